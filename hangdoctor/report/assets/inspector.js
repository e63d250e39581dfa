// The side panel: the stack of whatever was chosen last, and the source around one of its frames.

const CONTEXT_LINES = 10;
const sources = new Map(report.sources);
const inspector = el("aside", { "aria-label": "Stack and source", tabindex: "-1" });
let chosen = null;

function sourceOf(frame) {
  const known = sources.get(frame.file) || {};
  const lines = [];
  for (let number = frame.line - CONTEXT_LINES; number <= frame.line + CONTEXT_LINES; number++) {
    if (number in known) lines.push([number, known[number]]);
  }
  if (frame.line in known) return sourceBlock(frame.where, lines, frame.line);
  return el("p", { class: "faint" }, `The source of ${frame.where} was not recorded.`);
}

function stackOf(frames) {
  const source = el("div", {});
  const show = (at) => {
    buttons.forEach((button, other) => button.classList.toggle("chosen", other === at));
    source.replaceChildren(sourceOf(frames[at]));
  };
  const buttons = frames.map((frame, at) =>
    el(
      "button",
      { class: frame.own ? "item" : "item library", click: () => show(at) },
      el("span", { class: "where" }, frame.where),
    ),
  );
  show(Math.max(frames.findIndex((frame) => frame.own), 0));
  return [source, el("p", { class: "faint" }, "The stack, innermost frame first:"), buttons];
}

function inspect(control, spot, context) {
  chosen?.classList.remove("chosen");
  chosen = control;
  chosen.classList.add("chosen");
  const frames = spot.stack === null ? [] : report.stacks[spot.stack].map((number) => report.frames[number]);
  inspector.replaceChildren();
  fill(inspector, {}, [
    el("h2", { class: "mono" }, spot.text),
    context && el("p", {}, prose(context)),
    frames.length ? stackOf(frames) : el("p", { class: "faint" }, "No stack was recorded."),
  ]);
}

function inspects(spot, context) {
  return (event) => inspect(event.currentTarget, spot, context);
}

function spotItem(spot, context) {
  const parts = [el("span", {}, spot.text), el("span", { class: "where" }, spot.where)];
  return el("button", { class: "item", click: inspects(spot, context) }, parts);
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  if (event.key === "s") (inspector.querySelector(".chosen") || inspector).focus();
  if (event.key === "Escape") chosen?.focus();
});
