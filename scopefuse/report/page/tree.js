// The scope tree, with one row for each class of scopes, and the search.

const MAX_ROW_CHIPS = 2;

const expandedScopes = new Set(listDominantScopes(root));

// A class is shown through the member that contains the selection, or else its first.
function listShownChildren(parent) {
  const selected = parent.children.find((child) => contains(child, selection.scope));
  const firstMembers = parent.children.filter((child) => child === child.class.members[0]);
  return firstMembers.map((child) => (child.class === selected?.class ? selected : child));
}

function createRow(scope, name, count) {
  const isSelected = scope === selection.scope;
  const attributes = { class: "row", role: "treeitem", tabindex: -1, "aria-selected": `${isSelected}` };
  const moduleClass = createElement("small", {}, scope.moduleClass);
  const row = createElement(
    "div",
    { ...attributes, title: scope.classPath, onclick: () => select({ scope }) },
    createElement("span", { class: "toggle" }),
    createElement("span", { class: `dot ${scope.outcome}` }),
    createElement("span", { class: "name" }, name || "(root)"),
    createCountBadge(count),
    moduleClass,
    ...[...scope.ops].slice(0, MAX_ROW_CHIPS).map((op) => createElement("span", { class: "chip" }, op)),
  );
  row.scope = scope;
  return row;
}

function createSubtree(scope) {
  const row = createRow(scope, scope.class.name, scope.class.members.length);
  const item = createElement("li", { role: "none" }, row);
  if (scope.children.length) {
    row.ariaExpanded = expandedScopes.has(scope);
    row.firstChild.onclick = (event) => {
      event.stopPropagation();
      setExpanded(row, !expandedScopes.has(scope));
    };
    if (expandedScopes.has(scope)) {
      const children = listShownChildren(scope);
      const list = appendPage(createElement("ul", { role: "group" }), children, createSubtree);
      const hidden = children.slice(ROWS_PER_PAGE).find((child) => contains(child, selection.scope));
      if (hidden) list.prepend(createSubtree(hidden));
      item.append(list);
    }
  }
  return item;
}

function setExpanded(row, isExpanded) {
  if (isExpanded) expandedScopes.add(row.scope);
  else expandedScopes.delete(row.scope);
  const item = createSubtree(row.scope);
  row.parentElement.replaceWith(item);
  item.firstChild.focus();
}

function createSearchResults(words) {
  const matches = scopes.filter((scope) => {
    const text = [scope.path, scope.moduleClass, ...scope.ops].join(" ").toLowerCase();
    return scope.size && words.every((word) => text.includes(word));
  });
  const createResult = (group) => {
    const scope = group.includes(selection.scope) ? selection.scope : group[0];
    const row = createRow(scope, group.length > 1 ? scope.classPath : scope.path, group.length);
    return createElement("li", { role: "none", class: "result" }, row);
  };
  const groups = [...Map.groupBy(matches, (scope) => scope.classPath).values()];
  if (!groups.length) return createElement("small", {}, "No scope matches.");
  return appendPage(createElement("ul", { role: "none" }), groups, createResult);
}

function showTree() {
  const tree = byId("tree");
  const hadFocus = tree.contains(document.activeElement);
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const list = words.length ? createSearchResults(words) : createElement("ul", { role: "none" }, createSubtree(root));
  tree.replaceChildren(list);
  const row = tree.querySelector('[aria-selected="true"]') ?? tree.querySelector(".row");
  if (!row) return;
  row.tabIndex = 0;
  if (hadFocus) row.focus({ preventScroll: true });
  // scrollIntoView would also scroll the page, in the narrow layout.
  const offset = row.getBoundingClientRect().top - tree.getBoundingClientRect().top;
  if (offset < 0 || offset + row.offsetHeight > tree.clientHeight) tree.scrollTop += offset - tree.clientHeight / 2;
}

function handleTreeKey(event) {
  const row = event.target;
  if (!row.scope) return;
  if (event.key === "Enter" || event.key === " ") row.click();
  else if (event.key === "ArrowRight" && row.ariaExpanded === "false") setExpanded(row, true);
  else if (event.key === "ArrowLeft" && row.ariaExpanded === "true") setExpanded(row, false);
  else if (event.key === "ArrowLeft") row.closest("ul").previousElementSibling?.focus();
  else return;
  event.preventDefault();
}
