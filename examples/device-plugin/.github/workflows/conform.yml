# Set the repository's variable ANYCCL_TARBALL to the URL of anyccl-VERSION-linux-x86_64.tar.gz.
# A plugin for real hardware needs a runner that has it.
name: conform
on: [push, pull_request]
permissions:
  contents: read
jobs:
  conform:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Install anyccl
        env:
          ANYCCL_TARBALL: ${{ vars.ANYCCL_TARBALL }}
        run: |
          curl --fail --silent --show-error --location "$ANYCCL_TARBALL" | tar -xz -C "$RUNNER_TEMP"
          echo "CMAKE_PREFIX_PATH=$RUNNER_TEMP/anyccl" >>"$GITHUB_ENV"
      - name: Build
        run: |
          cmake -B build -D CMAKE_BUILD_TYPE=Release
          cmake --build build
      - name: Run conformance
        run: ctest --test-dir build --verbose
      - name: Pack
        run: |
          cpack --config build/CPackConfig.cmake -B dist
          pipx run build --wheel --outdir dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: |
            dist/*.deb
            dist/*.whl
