// The header, the selection and the keyboard shortcuts. Only visible elements are built, so large models stay fast.

// With a `group` of findings, the panes show the one at `index` in place of the whole `scope`.
let selection = { scope: root };

function showSummary() {
  document.title = `${data.title} · scopefuse`;
  byId("title").append(data.title);
  byId("subtitle").append(`scopefuse report · ${data.format} · target ${data.target}`);
  if (data.requires.length) byId("subtitle").append(` · requires ${data.requires.join(", ")}`);
  const formatChange = (a, b) => [...new Set([a, b])].map(formatNumber).join(" → ");
  const fusions = findings.filter(({ kind }) => kind.op);
  const figures = {
    layers: formatNumber(fusions.length),
    nodes: formatChange(data.nodes_before, data.nodes_after),
    ...(data.opset_before && { opset: formatChange(data.opset_before, data.opset_after) }),
    "near misses": formatNumber(findings.filter(({ kind }) => kind.outcome === "missed").length),
  };
  for (const [name, value] of Object.entries(figures)) {
    byId("figures").append(createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value)));
  }
  const groups = [...Map.groupBy(fusions, ({ kind }) => `${kind.outcome} ${kind.op}`).values()];
  for (const group of groups.sort((a, b) => b.length - a.length)) {
    const { op, outcome } = group[0].kind;
    const onclick = () => {
      byId("search").value = op;
      showTree();
    };
    const attributes = { class: `chip ${outcome}`, title: outcome, onclick };
    byId("kinds").append(createElement("button", attributes, `${formatNumber(group.length)} ${op}`));
  }
}

function showPath() {
  const buttons = [];
  for (let scope = selection.scope; scope; scope = scope.parent) {
    buttons.unshift(createElement("button", { onclick: () => select({ scope }) }, scope.name || data.title));
  }
  byId("path").replaceChildren(...buttons);
}

// Steps through the findings of the selected kind, or else through the scopes that equal the selected one.
function showStepper() {
  const { scope, group } = selection;
  const items = group ?? listEqualScopes(scope);
  const index = group ? selection.index : items.indexOf(scope);
  const step = (offset) => {
    const nextIndex = (index + offset + items.length) % items.length;
    select(group ? { scope, group, index: nextIndex } : { scope: items[nextIndex] });
  };
  const { kind, scope: findingScope } = group?.[index] ?? {};
  const position = `${index + 1} of ${formatNumber(items.length)}`;
  const subject = group ? `${kind.op ?? kind.pass_name} in ${findingScope.path || "(root)"}` : "equal scopes";
  byId("stepper").hidden = !group && items.length === 1;
  byId("position").textContent = group ? `${position}: ${subject}` : `${position} ${subject}`;
  byId("previous").onclick = () => step(-1);
  byId("next").onclick = () => step(1);
  byId("close").hidden = !group;
}

function select(next, { addsHistory = true } = {}) {
  const isNewScope = next.scope !== selection.scope || !addsHistory;
  selection = next;
  if (isNewScope) {
    for (let scope = next.scope; scope; scope = scope.parent) expandedScopes.add(scope);
    showPath();
    showFindings();
    showTree();
    if (addsHistory) history.pushState(null, "", `#${formatFragment(next.scope)}`);
  }
  markSelectedFinding();
  showStepper();
  showPanes();
}

const formatFragment = (scope) => encodeURIComponent(scope.path.toWellFormed()).replaceAll("%2F", "/");

function followFragment() {
  const fragment = location.hash.slice(1).replaceAll("%2F", "/");
  select({ scope: scopes.find((scope) => formatFragment(scope) === fragment) ?? root }, { addsHistory: false });
}

function handleShortcut(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === byId("search")) {
    if (event.key !== "ArrowDown" && event.key !== "Enter") return;
    byId("tree").querySelector(".row")?.focus();
  } else if (event.key === "/") byId("search").select();
  else if (event.key === "[") byId("previous").click();
  else if (event.key === "]") byId("next").click();
  else if (event.key === "Escape") select({ scope: selection.group ? selection.scope : (selection.scope.parent ?? root) });
  else return;
  event.preventDefault();
}

enableArrowKeys(byId("tree"), ".row");
enableArrowKeys(byId("findings"), ".finding");
byId("tree").onkeydown = handleTreeKey;
byId("search").oninput = showTree;
byId("auxiliary").onchange = byId("fit").onchange = showPanes;
byId("close").onclick = () => select({ scope: selection.scope });
document.onkeydown = handleShortcut;
window.onhashchange = followFragment;
showSummary();
followFragment();
