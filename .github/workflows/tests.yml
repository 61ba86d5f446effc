name: tests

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
  # Lint and the quick tests, as a contributor runs them: without PyTorch, a browser or root.
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make check

  # Lint with PyTorch's types, and every test that needs no card.
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with: { persist-credentials: false }
      - uses: actions/setup-python@v6
        with: { python-version: "3.11" }
      - uses: mamba-org/setup-micromamba@v2
        with: { init-shell: none }
      - name: Make room for PyTorch and the images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Let mmdebstrap verify Debian's packages
        run: sudo apt-get update -qq && sudo apt-get install -qq --yes debian-archive-keyring
      - name: Let root use git in this checkout
        run: sudo git config --system --add safe.directory "$PWD"
      # As root, for network namespaces, mounts and isolated jobs. With CI set, a test that lacks a program fails.
      - run: sudo env PATH="$PATH" CI=true .ci/run
