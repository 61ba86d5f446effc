"""Arrays in, arrays out: the compute behind the built-in kinds."""
