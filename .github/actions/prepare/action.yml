name: prepare
description: Adds to Rust's image what the make targets need to install the rest
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        apt-get update -qq
        apt-get install -y -qq --no-install-recommends python3-pip python3-venv
        rustup component add clippy rustfmt
        git config --global --add safe.directory "$GITHUB_WORKSPACE"
    - uses: mamba-org/setup-micromamba@v2
      with:
        micromamba-binary-path: /usr/local/bin/micromamba
        init-shell: none
