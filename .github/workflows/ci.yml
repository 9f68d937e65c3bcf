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
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: dtolnay/rust-toolchain@1.95
        with: {components: "clippy, rustfmt"}
      # The runner's own containerd conflicts with the distribution's.
      - run: sudo apt-get remove -y containerd.io moby-containerd || true
      - run: sudo -E env "PATH=$PATH" .ci/run

  packages:
    if: startsWith(github.ref, 'refs/tags/')
    needs: checks
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - uses: mamba-org/setup-micromamba@v2
      - uses: dtolnay/rust-toolchain@1.95
      - run: sudo -E env -u GH_TOKEN "PATH=$PATH" .ci/release
      - name: Build the image and the chart
        run: |
          docker build --tag "weightfs:${GITHUB_REF_NAME#v}" .
          docker save "weightfs:${GITHUB_REF_NAME#v}" | gzip > weightfs-image.tar.gz
          helm package helm/weightfs
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes dist/* weightfs-image.tar.gz weightfs-*.tgz
