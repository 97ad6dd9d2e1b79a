name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels: # pyproject.toml has the settings.
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-26, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v3
        if: runner.os == 'Linux'
      - name: Install GCC 16 for glibc 2.28, which the container sees in /host/tmp/gcc
        if: runner.os == 'Linux'
        shell: bash -l {0}
        env:
          TARGET: ${{ runner.arch == 'X64' && 'linux-64' || 'linux-aarch64' }}
        run: micromamba create -y -p /tmp/gcc -c conda-forge "gxx_impl_$TARGET=16" "sysroot_$TARGET=2.28"
      - uses: ilammy/msvc-dev-cmd@v1 # OpenSSL's build needs nmake and NASM on PATH.
        if: runner.os == 'Windows'
      - uses: ilammy/setup-nasm@v1
        if: runner.os == 'Windows'
      - run: pipx run "cibuildwheel>=4.4,<5" --output-dir dist
      - name: Audit the wheels
        shell: bash
        run: |
          pip install pytest -r requirements-platforms.txt
          UNISONO_WHEELS=$(python -c "import glob, os; print(*glob.glob('dist/*.whl'), sep=os.pathsep)")
          export UNISONO_WHEELS
          # The excluded test expects the runtime libraries of the cross-compilers.
          pytest tests/platforms/test_wheels.py -k "not runtime_license"
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl

  sdist:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v7
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz
