name: Other versions

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - {versions: lowest, python: "3.11"}
          - {versions: newest, python: "3.14"}  # The newest that Ray has wheels for, which "3.x" may not be.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install uv, and what the window, Ray and Prometheus tests need
        run: |
          pip install uv
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends xvfb iproute2 prometheus
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/versions ${{ matrix.versions }}
        env:
          IMPALA_TEST_NEEDS_PROGRAMS: "1"
