// A straggler's work in each step, against that of its peers.

const PLOT = { width: 820, height: 260, left: 64, right: 700, top: 30, bottom: 214 };

// Round values from `low` to `high`, at most about `count` of them.
function ticks(low, high, count) {
  const rough = (high - low || 1) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, at) => +((first + at) * step).toPrecision(6));
}

function workPlot({ points, who, since, lasted }) {
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const works = points.flatMap((point) => point.slice(1)).sort((a, b) => a - b);
  const highest = Math.min(works.at(-1) * 1.1, works[Math.floor(works.length * 0.9)] * 1.6); // a checkpoint is cut off
  const x = (at) => PLOT.left + ((at - first) / (last - first || 1)) * (PLOT.right - PLOT.left);
  const y = (work) => PLOT.bottom - (Math.min(work, highest) / highest) * (PLOT.bottom - PLOT.top);
  const line = (column, name) =>
    svg("polyline", { class: name, points: points.map((point) => `${x(point[0])},${y(point[column])}`).join(" ") });
  const [unit, seconds] = last - first > 7200 ? ["hours", 3600] : last - first > 300 ? ["minutes", 60] : ["seconds", 1];
  const peersY = y(points.at(-1)[2]);
  const ownY = Math.min(y(points.at(-1)[1]), peersY - 15);
  const spell = { x: x(0), y: PLOT.top, width: x(Math.min(lasted ?? last, last)) - x(0), height: PLOT.bottom - PLOT.top };
  const title = "Work in each step, outside waits";
  return svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": title },
    svg("text", { class: "left", x: PLOT.left, y: 12 }, title),
    svg("rect", { class: "spell", ...spell }),
    ticks(0, highest, 5).map((work) => [
      svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(work), y2: y(work) }),
      svg("text", { class: "right", x: PLOT.left - 8, y: y(work) }, highest < 1 ? `${+(work * 1000).toFixed(2)} ms` : `${work} s`),
    ]),
    ticks(first / seconds, last / seconds, 8).map((at) => svg("text", { x: x(at * seconds), y: PLOT.bottom + 14 }, `${at}`)),
    svg("text", { x: (PLOT.left + PLOT.right) / 2, y: PLOT.bottom + 36 }, `${unit} from ${since}`),
    line(2, "peers"),
    line(1, "own"),
    svg("text", { class: "left own", x: PLOT.right + 8, y: ownY }, who.length > 16 ? "the slow ranks" : who),
    svg("text", { class: "left peers", x: PLOT.right + 8, y: peersY }, "peers (median)"),
  );
}

function stragglerFigure(straggler) {
  return [
    el("p", {}, prose(`${sentence(straggler.text)}.`)),
    straggler.between && el("p", {}, prose(`${sentence(straggler.between)}.`)),
    straggler.points.length > 1 && workPlot(straggler),
  ];
}
