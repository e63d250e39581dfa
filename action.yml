name: hangdoctor check
description: Run a torch.distributed job, and fail on the line that hangs it or pairs its calls wrongly
branding:
  icon: activity
  color: red

inputs:
  command:
    description: The shell command that starts the job. Its Python and torch are your own. With `--ranks`, a script and its arguments.
    required: true
  mode:
    description: "`check`, or `rehearse` for a job that was written for GPUs."
    default: check
  options:
    description: Options of that command, separated by white space, such as `--as nccl --expect-ranks 4`.
    default: ""
  working-directory:
    description: Where the command runs, and where the search for `pyproject.toml` starts.
    default: .
  python:
    description: A Python of 3.10 or newer for hangdoctor itself, which gets an environment of its own.
    default: python3

outputs:
  verdict:
    description: "`clean`, `fault` or `inconclusive`."
    value: ${{ steps.check.outputs.verdict }}
  reports:
    description: The folder that holds `report.json`, `report.html` and `junit.xml`.
    value: ${{ steps.check.outputs.reports }}

runs:
  using: composite
  steps:
    - name: Install hangdoctor
      shell: bash
      env:
        ACTION_PYTHON: ${{ inputs.python }}
      run: |
        if [ ! -x "$RUNNER_TEMP/hangdoctor/bin/hangdoctor" ]; then
          "$ACTION_PYTHON" -m venv "$RUNNER_TEMP/hangdoctor"
          "$RUNNER_TEMP/hangdoctor/bin/python" -m pip install --quiet "$GITHUB_ACTION_PATH"
        fi
    - name: Check the job
      id: check
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ACTION_COMMAND: ${{ inputs.command }}
        ACTION_MODE: ${{ inputs.mode }}
        ACTION_OPTIONS: ${{ inputs.options }}
      run: |
        if [ "$ACTION_MODE" != check ] && [ "$ACTION_MODE" != rehearse ]; then
          echo "::error title=hangdoctor::the input mode must be check or rehearse"
          exit 2
        fi
        bin="$RUNNER_TEMP/hangdoctor/bin"
        reports=$(mktemp -d "$RUNNER_TEMP/hangdoctor-reports.XXXXXX")
        echo "reports=$reports" >> "$GITHUB_OUTPUT"
        read -r -a options <<< "${ACTION_OPTIONS//$'\n'/ }"
        job=(bash -eo pipefail -c "$ACTION_COMMAND")
        if [[ " ${options[*]} " =~ \ --ranks[\ =] ]]; then  # hangdoctor is then the launcher, and needs the words
          eval "job=($ACTION_COMMAND)"
        fi
        status=0
        "$bin/hangdoctor" "$ACTION_MODE" --json "$reports/report.json" --html "$reports/report.html" \
          --junit "$reports/junit.xml" "${options[@]}" -- "${job[@]}" || status=$?
        if [ -s "$reports/report.json" ]; then
          "$bin/python" -c 'import json, sys; print("verdict=" + json.load(sys.stdin)["verdict"])' \
            < "$reports/report.json" >> "$GITHUB_OUTPUT"
        fi
        exit "$status"
