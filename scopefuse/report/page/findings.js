// The fusions and refusals of the selected scope, with one row for each kind.

const KIND_ORDER = ["missed", "unchecked", "fused", "inline", ""];

// Selecting a row shows its first finding. The stepper in the toolbar reaches the others.
function createFindingRow(group) {
  const { kind } = group[0];
  const distinctPaths = new Set(group.map(({ scope }) => scope.path || "(root)"));
  const paths = [...Map.groupBy(distinctPaths, maskIndices)].map(([pattern, [path, other]]) => (other ? pattern : path));
  const isInSelectedScope = group.every(({ scope }) => scope === selection.scope);
  const location = paths.slice(0, 2).join(", ") + (paths.length > 2 ? ` and ${paths.length - 2} more` : "");
  const onclick = () => select({ scope: selection.scope, group, index: 0 });
  const row = createElement(
    "button",
    { class: `finding ${kind.outcome}`, tabindex: -1, onclick },
    createElement("b", {}, kind.op ?? kind.pass_name, createCountBadge(group.length)),
    createElement("span", { class: "summary" }, kind.summary),
    createElement("small", { class: "location", title: location }, isInSelectedScope ? "" : location),
    Boolean(kind.detail) && createElement("small", { class: "detail" }, kind.detail),
  );
  row.kind = kind;
  return row;
}

function showFindings() {
  const { scope } = selection;
  const owners = new Set(sides.before.filter((node) => contains(scope, node.scope)).map((node) => node.finding));
  const relevant = findings.filter((finding) => contains(scope, finding.scope) || owners.has(finding));
  const getRank = ([{ kind }]) => KIND_ORDER.indexOf(kind.outcome);
  const groups = [...Map.groupBy(relevant, ({ kind }) => kind).values()];
  groups.sort((a, b) => getRank(a) - getRank(b) || b.length - a.length);
  const { near = [], far = [] } = Object.groupBy(groups, ([{ kind }]) => (kind.outcome ? "near" : "far"));

  const list = byId("findings");
  list.replaceChildren(groups.length ? "" : createElement("small", {}, "No pass came near this scope."));
  appendPage(list, near, createFindingRow);
  if (far.length) {
    const summary = createElement("summary", {}, `${formatCount(far.flat().length, "candidate")} far from any layer`);
    list.append(appendPage(createElement("details", { open: !near.length }, summary), far, createFindingRow));
  }
  if (data.undiagnosed_count && groups.some(([{ kind }]) => !kind.op)) {
    const count = formatCount(data.undiagnosed_count, "candidate");
    list.append(createElement("small", {}, `No cause was searched for ${count}; run scopefuse explain on their scope.`));
  }
  for (const parent of [list, ...list.querySelectorAll("details")]) {
    parent.querySelector(".finding")?.setAttribute("tabindex", 0);
  }
}

function markSelectedFinding() {
  for (const row of document.querySelectorAll(".finding")) row.ariaPressed = row.kind === selection.group?.[0].kind;
}
