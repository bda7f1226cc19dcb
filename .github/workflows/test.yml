name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      IMPALA_TEST_BASE_IMAGE: python:3.11-slim
      IMPALA_TEST_NEEDS_PROGRAMS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install what the window, Ray and Prometheus tests need
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends xvfb iproute2 prometheus
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test
      - run: make test-extended

  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
