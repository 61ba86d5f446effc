# What needs public registries, much disk or a kubelet. tests.yml runs the other checks.
name: containers

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  image:
    runs-on: ${{ matrix.runner || 'ubuntu-24.04' }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - targets: server worker-cpu worker-cuda11 worker-cuda12 worker-cuda13
          - targets: worker-cuda12-torch
          - targets: worker-cuda13-torch
          - targets: server worker-cpu
            runner: ubuntu-24.04-arm
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - name: Make room for PyTorch
        if: contains(matrix.targets, 'torch')
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build from the public bases, and run doctor in each image
        run: |
          for target in ${{ matrix.targets }}; do
            docker buildx bake --file compose/docker-bake.hcl --load --set "$target.tags=localhost/built" "$target"
            docker run --rm --read-only --tmpfs /tmp --volume /var/lib/gpuyard localhost/built doctor
          done

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - run: docker buildx bake --file compose/docker-bake.hcl --load server worker-cpu
      # The runner has kind, kubectl and Helm.
      - run: kind create cluster --wait 3m
      - name: Give the cluster the images
        run: |
          docker images 'localhost/gpuyard-*' --format '{{.Repository}}:{{.Tag}}' | xargs kind load docker-image
      - name: Hold the pods to the restricted level
        run: |
          kubectl create namespace gpuyard
          kubectl label namespace gpuyard pod-security.kubernetes.io/enforce=restricted
          kubectl config set-context --current --namespace gpuyard
      - name: Install, upgrade, and run a job after each
        run: |
          for grace in 10 20; do
            sed "s/graceSeconds:.*/graceSeconds: $grace/" helm/examples/kind.yaml > "$RUNNER_TEMP/values.yaml"
            helm upgrade --install gpuyard helm/gpuyard --values "$RUNNER_TEMP/values.yaml" \
              --set image.registry=localhost --wait --timeout 8m
            helm test gpuyard --logs --timeout 5m
          done
      - run: helm uninstall gpuyard --wait
      - if: failure()
        run: |
          kubectl describe pods
          kubectl get pods --output name | xargs -n 1 kubectl logs --all-containers --prefix --tail 200
