name: test
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # The tests install Debian's packages, and make namespaces and mounts.
    container:
      image: rust:1.95-bookworm
      options: --privileged --shm-size 2g
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
      - run: .ci/run
