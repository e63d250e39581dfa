// The wait-for graph: nodes on an ellipse, and on each arrow the line where the wait is.

const GRAPH_WIDTH = 820;
const NODE_HEIGHT = 32;
const LONGEST_LABEL = 26;

function shortened(text) {
  return text.length > LONGEST_LABEL ? `...${text.slice(3 - LONGEST_LABEL)}` : text;
}

function placeNodes(nodes, height) {
  return nodes.map((node, at) => {
    const angle = Math.PI + (2 * Math.PI * at) / nodes.length;
    const name = node.name.length > LONGEST_LABEL ? `${node.name.slice(0, LONGEST_LABEL - 3)}...` : node.name;
    const x = GRAPH_WIDTH / 2 + (nodes.length > 1 ? 290 * Math.cos(angle) : 0);
    const y = height / 2 + (nodes.length > 2 ? (height / 2 - 70) * Math.sin(angle) : 0);
    return { ...node, shown: name, x, y, width: name.length * 7.5 + 24 };
  });
}

// Where the line from a node's middle towards a point leaves its box.
function rim(node, point) {
  const [dx, dy] = [point.x - node.x, point.y - node.y];
  const scale = Math.min((node.width / 2 + 4) / Math.abs(dx), (NODE_HEIGHT / 2 + 4) / Math.abs(dy));
  return { x: node.x + dx * scale, y: node.y + dy * scale };
}

// Every arrow bends to its left, so that two which point opposite ways stay apart.
function route(from, to) {
  if (from === to) {
    const [x, y] = [from.x, from.y - NODE_HEIGHT / 2 - 2];
    return { d: `M${x - 22},${y} C${x - 60},${y - 52} ${x + 60},${y - 52} ${x + 22},${y}`, x, y: y - 40 };
  }
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const bend = 60 / Math.hypot(dx, dy);
  const pull = { x: (from.x + to.x) / 2 + dy * bend, y: (from.y + to.y) / 2 - dx * bend };
  const [start, end] = [rim(from, pull), rim(to, pull)];
  const along = (axis) => 0.3025 * start[axis] + 0.495 * pull[axis] + 0.2025 * end[axis]; // 45% of the way
  return { d: `M${start.x},${start.y} Q${pull.x},${pull.y} ${end.x},${end.y}`, x: along("x"), y: along("y") };
}

function box(x, y, width, height, text) {
  const corner = { x: x - width / 2, y: y - height / 2 };
  return [svg("rect", { ...corner, width, height, rx: 5 }), svg("text", { x, y }, text)];
}

function arrowLabel(arrow, path) {
  const text = shortened(arrow.label);
  const click = inspects(arrow, arrow.rule);
  const keydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    click(event);
  };
  return svg(
    "g",
    { class: "arrow", role: "button", tabindex: "0", "aria-label": `${arrow.text}, ${text}`, click, keydown },
    svg("title", {}, arrow.text),
    box(path.x, path.y, text.length * 7.3 + 12, 20, text),
  );
}

let graphsDrawn = 0;

function waitGraph(graph) {
  const height = graph.nodes.length <= 2 ? 140 : 250 + 30 * graph.nodes.length;
  const nodes = placeNodes(graph.nodes, height);
  const paths = graph.arrows.map((arrow) => route(nodes[arrow.from], nodes[arrow.to]));
  const id = `head-${graphsDrawn++}`;
  const head = { id, viewBox: "0 0 10 10", refX: 9, refY: 5, markerWidth: 8, markerHeight: 8, orient: "auto" };
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${GRAPH_WIDTH} ${height}`, role: "group", "aria-label": "Who waits for whom" },
    svg("marker", head, svg("path", { d: "M0,0 L10,5 L0,10 z" })),
    graph.arrows.map((arrow, at) =>
      svg("path", { class: arrow.inferred ? "wire inferred" : "wire", d: paths[at].d, "marker-end": `url(#${id})` }),
    ),
    nodes.map((node) =>
      svg(
        "g",
        { class: node.guilty ? "node guilty" : "node" },
        svg("title", {}, node.name),
        box(node.x, node.y, node.width, NODE_HEIGHT, node.shown),
      ),
    ),
    graph.arrows.map((arrow, at) => arrowLabel(arrow, paths[at])),
  );
  const waits = graph.waits.map((wait) => spotItem(wait, wait.rule));
  return [drawing, waits, leftOut(graph.moreWaits, "waits", "are in the JSON report")];
}
