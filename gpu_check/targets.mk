# docs/operations/check-a-gpu.md describes these.
# ARGS goes to the check, as in: make gpu-check ARGS="jobs --only kmeans"
.PHONY: gpu-check gpu-bundle gpu-rehearsal

# It sets up for itself, and only once it has found a card.
gpu-check:
	@$(PYTHON) -m gpu_check $(ARGS)

gpu-bundle: .venv/installed-bundle
	@$(BIN)/python -m gpu_check.bundle $(if $(FOR_PYTHON),--python $(FOR_PYTHON))

gpu-rehearsal: gpu-bundle
	@$(BIN)/python -m gpu_check.rehearsal $(ARGS)

.venv/installed-bundle: constraints.txt | .venv/bin/pip
	$(BIN)/python -c 'import numpy, packaging' 2>/dev/null || $(BIN)/pip install --quiet --constraint constraints.txt numpy packaging
	touch $@
