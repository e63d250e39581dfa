// The page, in the order in which it is read: the finding, the timeline, the waits, then the rest.

function sideCard(side, role) {
  const context = [side.who, side.position, side.detour].filter(Boolean).join(", ");
  return el(
    "button",
    { class: side.guilty ? "side blamed" : "side", click: inspects(side, context) },
    el("strong", { class: side.guilty ? "guilty" : "" }, side.who, side.guilty && ` (${role})`),
    el("span", { class: "mono" }, side.text),
    el("span", { class: "faint" }, side.position),
    el("span", { class: "where" }, side.where),
    side.detour && el("span", { class: "faint" }, prose(side.detour)),
  );
}

function findingBody(finding) {
  return [
    el("div", { class: "sides" }, finding.sides.map((side) => sideCard(side, finding.role))),
    finding.excerpts.map(({ file, lines, line, observed }) =>
      sourceBlock(file, lines, line, observed ? ">" : "?"),
    ),
    list(finding.details),
    finding.citations.map((citation) => el("p", { class: "mono faint" }, citation)),
    finding.culprits && el("p", {}, el("strong", { class: "guilty" }, `${sentence(finding.role)}: `), finding.culprits),
    el("p", { class: "help" }, el("strong", {}, "Help: "), prose(finding.help)),
    el("p", { class: "faint" }, prose(`More: \`hangdoctor explain ${finding.kind}\``)),
  ];
}

function furtherFinding(finding) {
  const summary = el("summary", {}, el("strong", { class: "fault" }, `${finding.title}: `), prose(finding.message));
  return el("details", {}, summary, findingBody(finding), finding.graph && waitGraph(finding.graph));
}

function section(heading, ...content) {
  return el("section", {}, el("h2", {}, heading), content);
}

function timelineSection(timeline) {
  const keys = "Arrow keys move, `+` and `-` zoom, `d` goes to the divergence, `s` to the stack and `Esc` back.";
  return section(
    "Timeline",
    timeline.tools(),
    timeline.grid,
    el("p", { class: "faint" }, prose(`Calls in order, not to scale. A red frame marks the divergence. ${keys}`)),
    leftOut(report.moreLanes, "lanes", "are left out; `hangdoctor log` shows any rank"),
  );
}

function drawPage() {
  const [first, ...further] = report.findings;
  const timeline = report.lanes.length > 0 && new Timeline(report.lanes);
  const threads = report.threads.map((thread) => spotItem(thread));
  const main = el(
    "main",
    {},
    el("p", { class: "faint" }, `hangdoctor, on ${report.coverage}`),
    el("h1", {}, el("span", { class: report.verdict }, `${report.title}: `), prose(report.message)),
    report.stall && el("p", {}, el("strong", {}, "Stalled: "), report.stall),
    first && findingBody(first),
    report.stragglers.length > 0 && section("Stragglers", report.stragglers.map(stragglerFigure)),
    report.covered && section("What was covered", el("p", {}, report.covered.text), list(report.covered.lines)),
    report.gaps.length > 0 && section("What the evidence lacks", list(report.gaps)),
    timeline && timelineSection(timeline),
    first?.graph && section("Who waits for whom", waitGraph(first.graph)),
    further.length > 0 && section("Further findings", further.map(furtherFinding)),
    leftOut(report.moreFindings, "findings", "are in the JSON report"),
    report.notes.length > 0 && section("Notes", list(report.notes)),
    threads.length > 0 && section("Where the threads stood", threads),
    leftOut(report.moreThreads, "stacks", "are in the text report"),
  );
  inspector.append(el("h2", {}, "Stack and source"), el("p", { class: "faint" }, "Choose a call to see its stack."));
  document.body.append(main, inspector);
  if (timeline) timeline.toDivergence();
  main.querySelector(".side, .item")?.click();
}

drawPage();
