# Builds and tests the release files. For a tag, it attaches them to a draft of a release.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The tests make namespaces and mounts.
    container:
      image: rust:1.95-bookworm
      options: --privileged --shm-size 2g
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: make test-packages
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
  draft:
    if: github.ref_type == 'tag'
    needs: packages
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          test -f "anyccl-${GITHUB_REF_NAME#v}.tar.gz"
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag ./*
