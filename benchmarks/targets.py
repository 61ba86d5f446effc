"""How a benchmark gives its verdict."""


def report_targets(targets: dict[str, bool]) -> bool:
    """Print each target, and say whether all are met."""
    for target, met in targets.items():
        print(f"  {'met' if met else 'MISSED'}: {target}", flush=True)
    return all(targets.values())
