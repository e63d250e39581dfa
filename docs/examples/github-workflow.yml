# Copy to .github/workflows/hangs.yml. OWNER is the account that holds the hangdoctor repository.
name: hangs
on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt
      - id: hangs
        uses: OWNER/hangdoctor@main
        with:
          command: torchrun --standalone --nproc-per-node 3 train.py
          options: --as nccl --expect-ranks 3
      - if: failure() && steps.hangs.outputs.reports
        uses: actions/upload-artifact@v4
        with:
          name: hangdoctor
          path: ${{ steps.hangs.outputs.reports }}
