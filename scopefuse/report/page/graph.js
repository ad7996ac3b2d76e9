// Lays out and draws a graph of boxes.

const BOX_HEIGHT = 24;
const CHARACTER_WIDTH = 7.5;
const MAX_LABEL_LENGTH = 34;
const SCROLLBAR_WIDTH = 16;
const MIN_SCALE = 0.65;
const PREFERRED_SCALE = 0.85;
const MAX_SCALE = 1.15;
const LAYOUT = { nodesep: 16, ranksep: 20, edgesep: 10, marginx: 12, marginy: 12 };

const truncateLabel = (label) => (label.length > MAX_LABEL_LENGTH ? `…${label.slice(1 - MAX_LABEL_LENGTH)}` : label);

// Boxes are {label, description, classes, isStack?, open?}, and edges are pairs of indices into `boxes`.
// `status` shows the description of the box that has the pointer or the focus.
function drawGraph(canvas, status, boxes, edges) {
  const graph = new dagre.graphlib.Graph().setGraph({ ...LAYOUT });
  const labels = boxes.map(({ label }) => truncateLabel(label));
  labels.forEach((label, id) => graph.setNode(id, { width: 22 + CHARACTER_WIDTH * label.length, height: BOX_HEIGHT }));
  for (const [from, to] of edges) graph.setEdge(from, to, {});
  dagre.layout(graph);

  const { width, height } = graph.graph();
  const scale = chooseScale((canvas.clientWidth - SCROLLBAR_WIDTH) / width, (canvas.clientHeight - 4) / height);
  const markerId = `arrow-${canvas.parentElement.id}`;
  const marker = { id: markerId, viewBox: "0 0 6 6", refX: 6, refY: 3, orient: "auto", markerUnits: "userSpaceOnUse" };
  const arrow = createElement("svg:path", { d: "M0 0L6 3L0 6z" });
  const paths = edges.map(([from, to]) =>
    createElement("svg:path", { d: formatCurve(graph.edge(from, to).points), "marker-end": `url(#${markerId})` }),
  );
  const highlight = (id) => {
    status.textContent = boxes[id]?.description ?? "";
    paths.forEach((path, index) => path.classList.toggle("active", edges[index].includes(id)));
  };
  const positions = boxes.map((_, id) => graph.node(id));
  // In reading order, which is also the order of the arrow keys.
  const ids = [...boxes.keys()].sort((a, b) => positions[a].y - positions[b].y || positions[a].x - positions[b].x);
  const elements = ids.map((id) => createBox(boxes[id], labels[id], positions[id], () => highlight(id)));
  elements[0].tabIndex = 0;
  canvas.append(
    createElement(
      "svg:svg",
      { viewBox: `0 0 ${width} ${height}`, width: width * scale, height: height * scale, onpointerleave: highlight },
      createElement("svg:marker", { ...marker, markerWidth: 6, markerHeight: 6 }, arrow),
      ...paths,
      ...elements,
    ),
  );
  enableArrowKeys(canvas, ".box");
  const target = positions[boxes.findIndex(({ classes }) => classes === "missed")];
  const first = positions[ids.find((id) => boxes[id].classes !== "outside")];
  canvas.scrollLeft = (target ?? first).x * scale - canvas.clientWidth / 2;
  canvas.scrollTop = target ? target.y * scale - canvas.clientHeight / 2 : 0;
}

// Scrolling down is easier than scrolling sideways, so a graph shrinks further to fit the width.
function chooseScale(widthScale, heightScale) {
  if (byId("fit").checked) return Math.min(MAX_SCALE, widthScale, heightScale);
  return Math.min(MAX_SCALE, Math.max(MIN_SCALE, widthScale), Math.max(PREFERRED_SCALE, heightScale));
}

function createBox({ classes, description, isStack, open }, label, { x, y, width }, highlight) {
  const frame = { x: x - width / 2, y: y - BOX_HEIGHT / 2, width, height: BOX_HEIGHT, rx: 6 };
  const handlers = {
    onclick: open,
    onkeydown: ({ key }) => key === "Enter" && open?.(),
    onpointerenter: highlight,
  };
  const attributes = { class: `box ${classes}`, role: open ? "button" : "img", "aria-label": description, tabindex: -1 };
  const element = createElement(
    "svg:g",
    { ...attributes, ...handlers },
    isStack && createElement("svg:rect", { ...frame, x: frame.x + 4, y: frame.y + 4 }),
    createElement("svg:rect", frame),
    createElement("svg:text", { x, y }, label),
  );
  element.addEventListener("focus", highlight);
  return element;
}

function formatCurve([first, ...rest]) {
  const bends = rest
    .slice(0, -1)
    .map((p, i) => `Q${p.x} ${p.y} ${(p.x + rest[i + 1].x) / 2} ${(p.y + rest[i + 1].y) / 2}`);
  return `M${first.x} ${first.y}${bends.join("")}L${rest.at(-1).x} ${rest.at(-1).y}`;
}
