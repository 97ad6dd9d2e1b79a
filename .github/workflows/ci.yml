name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  native:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-26, windows-latest] # CMake picks MSVC on Windows.
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v3 # dev.py installs GCC 16 with it.
        if: runner.os == 'Linux'
      - uses: ilammy/msvc-dev-cmd@v1 # OpenSSL's build needs nmake and NASM on PATH.
        if: runner.os == 'Windows'
      - uses: ilammy/setup-nasm@v1
        if: runner.os == 'Windows'
      - name: Allow the tests to create network namespaces
        if: runner.os == 'Linux'
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: python3 dev.py demo
      - run: python3 dev.py test

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v3
      - run: python3 dev.py lint
