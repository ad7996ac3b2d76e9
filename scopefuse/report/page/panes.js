// Chooses the boxes and edges of the Before and After panes. An item is a node, or a class of scopes.

const BOXES_PER_PAGE = 80;
const MAX_OUTSIDE_BOXES = 12;
const MAX_EDGES = 3 * BOXES_PER_PAGE;
const MAX_EXPANDED_NODES = 40;
const MAX_CONTEXT_NODES = 16;

const isVisible = (node) => !node.isAuxiliary || byId("auxiliary").checked;
const listNeighbors = (node) => [...node.producers, ...node.consumers].filter(isVisible);

// A fusion is its members or what replaced them. A refusal is the nodes nearest to the one that it names.
function listFindingNodes(nodes, finding) {
  if (finding.kind.op) {
    const isPart = (owner) => owner !== undefined && (owner === finding || isPart(owner.parent));
    return nodes.filter((node) => isPart(node.finding));
  }
  const named = nodes.filter((node) => node.name === finding.nodeName);
  const center = named.find((node) => contains(finding.scope, node.scope)) ?? named[0];
  if (!center) return nodes.filter((node) => contains(finding.scope, node.scope));
  const nearest = new Set([center]);
  for (const node of nearest) {
    for (const other of listNeighbors(node)) {
      if (other.scope && !other.finding && nearest.size < MAX_CONTEXT_NODES) nearest.add(other);
    }
  }
  return nodes.filter((node) => nearest.has(node));
}

// Returns the class of the outermost scope around `node` that is not in `openScopes`, or else the node.
function findItem(node, openScopes) {
  let outermost;
  for (let scope = node.scope; scope && !openScopes.has(scope); scope = scope.parent) outermost = scope;
  if (!outermost) return node;
  // Beside an open member of their class, scopes stand for themselves.
  const isSplit = [...openScopes].some((scope) => scope.class === outermost.class);
  return isSplit ? (outermost.singleton ??= { name: outermost.name, members: [outermost] }) : outermost.class;
}

function describeItem(item, side) {
  if (item.members) {
    const [scope] = item.members;
    const count = item.members.length;
    const size = `${count > 1 ? `${formatNumber(count)} × ` : ""}${formatCount(scope.size, "node")}`;
    const description = [count > 1 ? scope.classPath : scope.path, scope.moduleClass, size].filter(Boolean).join(" · ");
    const open = () => select({ scope });
    return { label: item.name, description, classes: `scope ${scope.outcome}`, isStack: count > 1, open };
  }
  const kind = item.finding?.kind;
  let type = item.type;
  if (side === "after" && kind?.is_call) type = kind.op;
  // The kernel is in a branch, which a run-time check selects.
  else if (side === "after" && kind?.outcome === "fused" && type === "If") type = `If: ${kind.op}`;
  const classes = kind?.outcome ?? (refusedNames.has(item.name) ? "missed" : "");
  const description = [item.name, item.type, item.tensorInfo, kind && `in ${kind.op}`].filter(Boolean).join(" · ");
  const open = kind && (() => select({ scope: selection.scope, group: [item.finding], index: 0 }));
  return { label: item.scope ? type : item.name, description, classes, open };
}

// Returns the boxes and edges of `items`, with outside boxes for some of their neighbors.
function connectItems(items, itemsByNode, openScopes, side) {
  const boxes = items.map((item) => describeItem(item, side));
  const indices = new Map(items.map((item, index) => [item, index]));
  const [sourceIndices, targetIndices] = [new Map(), new Map()];
  const getOutsideIndex = (node, isSource) => {
    const item = itemsByNode.get(node) ?? findItem(node, openScopes);
    // Scopes, inputs and outputs whose names differ only in a number, as the caches of the layers do, share a box.
    const key = item === node && node.scope ? node : maskIndices(item.name);
    const known = isSource ? sourceIndices : targetIndices;
    if (!known.has(key) && boxes.length < items.length + MAX_OUTSIDE_BOXES) {
      known.set(key, boxes.push({ ...describeItem(item, side), classes: "outside", item }) - 1);
    }
    const box = boxes[known.get(key)];
    if (box && box.item.name !== item.name) Object.assign(box, { label: key, isStack: true });
    return known.get(key);
  };
  const edges = new Map();
  const addEdge = (...edge) => edge[0] !== edge[1] && !edge.includes(undefined) && edges.set(`${edge}`, edge);
  const getInsideIndex = (node) => indices.get(itemsByNode.get(node));
  for (const node of itemsByNode.keys()) {
    const index = getInsideIndex(node);
    if (index === undefined) continue;
    for (const producer of node.producers.filter(isVisible)) {
      addEdge(getInsideIndex(producer) ?? getOutsideIndex(producer, true), index);
    }
    for (const consumer of node.consumers.filter(isVisible)) {
      if (getInsideIndex(consumer) === undefined) addEdge(index, getOutsideIndex(consumer, false));
    }
  }
  return { boxes, edges: [...edges.values()] };
}

// A small scope shows all its nodes. A large one shows its children as boxes, a page at a time.
function showPane(side, start = 0) {
  const { scope, group, index } = selection;
  const isInScope = (node) => contains(scope, node.scope);
  const selected = group ? listFindingNodes(sides[side], group[index]) : sides[side].filter(isInScope);
  const nodes = selected.filter(isVisible);
  const isFolded = !group && sides.before.filter((node) => isInScope(node) && isVisible(node)).length > MAX_EXPANDED_NODES;
  const openScopes = new Set(isFolded ? listDominantScopes(scope) : []);
  for (let step = group?.[index].scope ?? scope; step; step = step.parent) openScopes.add(step);
  const itemsByScope = new Map();
  const getItem = (node) => {
    if (!isFolded || openScopes.has(node.scope)) return node;
    if (!itemsByScope.has(node.scope)) itemsByScope.set(node.scope, findItem(node, openScopes));
    return itemsByScope.get(node.scope);
  };
  const itemsByNode = new Map(nodes.map((node) => [node, getItem(node)]));
  const items = [...new Set(itemsByNode.values())];
  const page = items.slice(start, start + BOXES_PER_PAGE);
  const { boxes, edges } = connectItems(page, itemsByNode, openScopes, side);

  const notes = [
    formatCount(selected.length, "node"),
    selected.length > nodes.length && `${formatNumber(selected.length - nodes.length)} hidden`,
    edges.length > MAX_EDGES && `${formatCount(edges.length - MAX_EDGES, "edge")} not drawn`,
    items.length > page.length && `boxes ${start + 1}–${start + page.length} of ${formatNumber(items.length)}`,
  ];
  const createPageButton = (label, pageStart) => {
    const onclick = () => {
      showPane(side, pageStart);
      const buttons = [...byId(side).querySelectorAll(".more")];
      (buttons.find((button) => button.textContent === label) ?? buttons[0]).focus();
    };
    return pageStart >= 0 && pageStart < items.length && createElement("button", { class: "more", onclick }, label);
  };
  const heading = createElement(
    "h3",
    {},
    side === "before" ? "Before" : "After",
    createElement("small", {}, notes.filter(Boolean).join(" · ")),
    createPageButton("earlier", start - BOXES_PER_PAGE),
    createPageButton("later", start + BOXES_PER_PAGE),
  );
  const canvas = createElement("div", { class: "canvas" });
  const status = createElement("small", { class: "status" });
  const hadFocus = byId(side).contains(document.activeElement);
  byId(side).replaceChildren(heading, canvas, status);
  const shortest = edges.sort((a, b) => Math.abs(a[0] - a[1]) - Math.abs(b[0] - b[1])).slice(0, MAX_EDGES);
  if (boxes.length) drawGraph(canvas, status, boxes, shortest);
  if (hadFocus) canvas.querySelector(".box")?.focus({ preventScroll: true });
}

function showPanes() {
  // A refusal changes nothing.
  byId("after").hidden = Boolean(selection.group && !selection.group[0].kind.op);
  showPane("before");
  if (!byId("after").hidden) showPane("after");
}
