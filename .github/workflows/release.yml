# A tag such as v0.2.0 builds a wheel for each processor, plays the demo from it, and attaches it to a draft release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      matrix:
        # The oldest that are offered, as a wheel needs the C library that it was built with.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: python3 -m venv "$RUNNER_TEMP/venv" && echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - run: pip install 'maturin[patchelf]' && maturin build --release --out dist
      - run: pip install dist/*.whl && cd "$RUNNER_TEMP" && asofdb demo
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/*.whl

  release:
    needs: wheel
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --title "$GITHUB_REF_NAME" ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}
