// A lane per class of alike ranks, aligned on the first divergent call. Calls are in order, not to scale.

const CELL_WIDTHS = [12, 90, 240];
const HUES = [210, 150, 275, 185, 95, 240, 310];

class Timeline {
  constructor(lanes) {
    this.lanes = lanes;
    this.centre = Math.max(...lanes.map((lane) => lane.anchor));
    this.ops = [...new Set(lanes.flatMap((lane) => lane.calls.map((call) => call.op)))];
    this.buttons = lanes.map((lane, row) => lane.calls.map((call, at) => this.button(lane, call, row, at)));
    this.rows = lanes.map((lane, row) => this.row(lane, this.buttons[row]));
    const keydown = (event) => this.onKey(event);
    this.grid = el("div", { class: "timeline", role: "grid", "aria-label": "Calls", keydown }, this.rows);
    const after = Math.max(...lanes.map((lane) => lane.calls.length - lane.anchor), 1);
    this.grid.style.setProperty("--columns", this.centre + after);
    this.status = el("span", { role: "status", class: "faint" });
    this.current = null;
  }

  button(lane, call, row, at) {
    const position = [call.index !== null && `call ${call.index}`, call.group && `group ${call.group}`];
    const context = [lane.who, ...position, call.state, call.divergent && "divergent"].filter(Boolean).join(", ");
    const click = () => {
      this.choose(row, at);
      inspect(button, call, context);
    };
    const classes = `call ${call.state}${call.divergent ? " divergent" : ""}`;
    const name = `${call.text} (${context})`;
    const second = [call.index !== null && `#${call.index}`, call.state !== "done" && call.state, call.where];
    const button = el(
      "button",
      { class: classes, tabindex: "-1", title: name, "aria-label": name, click },
      el("span", {}, call.text),
      el("span", {}, second.filter(Boolean).join(" ")),
    );
    button.style.setProperty("--hue", HUES[this.ops.indexOf(call.op) % HUES.length]);
    return button;
  }

  row(lane, buttons) {
    const cells = buttons.map((button) => el("div", { class: "cell", role: "gridcell" }, button));
    if (cells.length) cells[0].style.gridColumnStart = this.centre - lane.anchor + 2;
    const name = el("div", { class: `lane-name${lane.guilty ? " guilty" : ""}`, role: "rowheader" }, lane.who);
    return el("div", { class: "lane", role: "row" }, name, cells);
  }

  // Makes a call the one stop that Tab has in the timeline. A position outside the lane means its nearest call.
  choose(row, wanted) {
    const at = Math.max(Math.min(wanted, this.buttons[row].length - 1), 0);
    if (!this.buttons[row][at]) return null;
    if (this.current) this.current.button.tabIndex = -1;
    this.current = { row, at, button: this.buttons[row][at] };
    this.current.button.tabIndex = 0;
    return this.current.button;
  }

  visit(row, at) {
    const button = this.choose(row, at);
    button?.focus();
    button?.click();
  }

  onKey(event) {
    if (!this.current || event.ctrlKey || event.metaKey || event.altKey) return;
    const { row, at } = this.current;
    const across = (step) => {
      let other = row + step;
      while (this.buttons[other]?.length === 0) other += step;
      if (this.lanes[other]) this.visit(other, at - this.lanes[row].anchor + this.lanes[other].anchor);
    };
    const action = {
      ArrowLeft: () => this.visit(row, at - 1),
      ArrowRight: () => this.visit(row, at + 1),
      ArrowUp: () => across(-1),
      ArrowDown: () => across(1),
      Home: () => this.visit(row, 0),
      End: () => this.visit(row, Infinity),
      d: () => this.visit(row, this.lanes[row].anchor),
      "+": () => this.zoom(this.level + 1),
      "-": () => this.zoom(this.level - 1),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  zoom(level) {
    this.level = Math.max(Math.min(level, CELL_WIDTHS.length - 1), 0);
    this.grid.style.setProperty("--cell", `${CELL_WIDTHS[this.level]}px`);
    this.grid.classList.toggle("overview", this.level === 0);
    if (!this.current) return;
    const column = this.centre + this.current.at - this.lanes[this.current.row].anchor;
    const room = this.grid.clientWidth - this.rows[0].firstChild.offsetWidth;
    this.grid.scrollLeft = (column + 0.5) * CELL_WIDTHS[this.level] - room / 2;
  }

  toDivergence() {
    const marked = this.lanes.findIndex((lane) => lane.calls.some((call) => call.divergent));
    const row = marked >= 0 ? marked : this.lanes.findIndex((lane) => lane.calls.length > 0);
    if (row >= 0) this.choose(row, this.lanes[row].anchor);
    this.zoom(CELL_WIDTHS.length - 1);
  }

  findRank(rank) {
    const row = this.lanes.findIndex((lane) => lane.runs.some(([low, high]) => low <= rank && rank <= high));
    this.status.textContent = row < 0 ? `No lane here holds rank ${rank}.` : `In the lane of ${this.lanes[row].who}.`;
    if (row >= 0) this.visit(row, this.lanes[row].anchor);
  }

  tools() {
    const keydown = (event) => {
      if (event.key !== "Enter" || event.target.value === "") return;
      event.preventDefault();
      this.findRank(Number(event.target.value));
    };
    return el(
      "div",
      { class: "tools" },
      el("button", { click: () => this.zoom(this.level - 1) }, "Zoom out"),
      el("button", { click: () => this.zoom(this.level + 1) }, "Zoom in"),
      el("button", { click: () => this.toDivergence() }, "To the divergence"),
      el("label", {}, "Find rank ", el("input", { type: "number", min: "0", keydown })),
      this.status,
    );
  }
}
