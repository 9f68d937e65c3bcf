name: ci
on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
permissions:
  contents: read

jobs:
  checks:
    # The checks need FUSE passthrough and resend, which came with Linux 6.9.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: dtolnay/rust-toolchain@1.95
        with: {components: "clippy, rustfmt"}
      # The runner's own containerd conflicts with the distribution's.
      - run: sudo apt-get remove -y containerd.io moby-containerd || true
      - run: sudo -E env "PATH=$PATH" .ci/run

  release-checks:
    if: startsWith(github.ref, 'refs/tags/')
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        # The hand-over is from a build of an earlier commit.
        with: {fetch-depth: 0}
      - uses: mamba-org/setup-micromamba@v2
      - uses: dtolnay/rust-toolchain@1.95
      - run: sudo -E env "PATH=$PATH" .ci/release

  packages:
    if: startsWith(github.ref, 'refs/tags/')
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, architecture: amd64}
          - {runner: ubuntu-24.04-arm, architecture: arm64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install maturin ziglang
      - run: packaging/build-portable
      - name: Install the package and load a model with it
        run: |
          sudo apt-get update
          sudo apt-get install -y ./dist/*.deb
          weightfs demo
      - name: Build the image
        run: |
          docker build --tag "weightfs:${GITHUB_REF_NAME#v}" .
          docker save "weightfs:${GITHUB_REF_NAME#v}" | gzip > dist/weightfs-image-${{ matrix.architecture }}.tar.gz
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.architecture }}", path: dist}

  publish:
    needs: [checks, release-checks, packages]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - run: helm package helm/weightfs --destination dist
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
