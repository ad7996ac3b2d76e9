// Turns the tables of page_data.py into linked objects.

const OUTCOMES = ["", "fused", "inline", "unchecked", "missed"]; // A scope shows the last of these that it contains.
const DOMINANT_SHARE = 0.8;

const data = JSON.parse(byId("data").textContent);

// Scopes are listed parents first, so the scopes under one are those from its `id` to its `lastId`.
const scopes = [];
for (const [name, parentId, moduleClass, representativeId, className] of data.scopes) {
  const id = scopes.length;
  const parent = scopes[parentId];
  const scope = { id, lastId: id, size: 0, name, parent, moduleClass, children: [], ops: new Set(), outcome: "" };
  scopes.push(scope);
  // A class is the siblings with equal structure and outcome. Most have one member.
  scope.class = representativeId === id ? { name: className || name, members: [] } : scopes[representativeId].class;
  scope.class.members.push(scope);
  scope.path = parent?.parent ? `${parent.path}/${name}` : name;
  scope.classPath = parent?.parent ? `${parent.classPath}/${scope.class.name}` : scope.class.name;
  parent?.children.push(scope);
}
const [root] = scopes;
const contains = (scope, other) => other !== undefined && scope.id <= other.id && other.id <= scope.lastId;

const findings = data.findings.map(([kindIndex, scopeId, nodeName]) => ({
  kind: data.kinds[kindIndex],
  scope: scopes[scopeId],
  nodeName,
}));
for (const [index, parentIndex] of data.nesting) findings[index].parent = findings[parentIndex];

// A node without a scope is an input or an output of its graph.
function readNodes(rows) {
  const nodes = rows.map(([name, typeIndex, scopeId, , findingIndex, infoIndex, isAuxiliary]) => ({
    name,
    type: data.strings[typeIndex],
    scope: scopes[scopeId],
    finding: findings[findingIndex],
    tensorInfo: data.strings[infoIndex],
    isAuxiliary,
    consumers: [],
  }));
  nodes.forEach((node, index) => {
    node.producers = rows[index][3].map((sourceIndex) => nodes[sourceIndex]);
    for (const producer of node.producers) producer.consumers.push(node);
  });
  return nodes;
}
const sides = { before: readNodes(data.before), after: readNodes(data.after) };
const refusedNames = new Set(findings.filter(({ kind }) => kind.outcome === "missed").map(({ nodeName }) => nodeName));

function raiseOutcome(scope, outcome) {
  if (OUTCOMES.indexOf(outcome) > OUTCOMES.indexOf(scope.outcome)) scope.outcome = outcome;
}
for (const { scope, kind } of findings) {
  raiseOutcome(scope, kind.outcome);
  if (kind.op) scope.ops.add(kind.op);
}
for (const { scope, finding, isAuxiliary } of sides.before) {
  if (scope && !isAuxiliary) {
    scope.size += 1;
    raiseOutcome(scope, finding?.kind.outcome);
  }
}
for (const scope of scopes.slice(1).reverse()) {
  scope.parent.lastId = Math.max(scope.parent.lastId, scope.lastId);
  scope.parent.size += scope.size;
  raiseOutcome(scope.parent, scope.outcome);
}
// TensorFlow gives constants, variables and shape arithmetic scopes of their own, which have nothing to draw.
for (const scope of scopes) scope.children = scope.children.filter((child) => child.size || child.outcome);

// Returns the class of `scope`, or else its counterparts in the nearest ancestor's class.
function listEqualScopes(scope) {
  if (scope.class.members.length > 1 || !scope.parent) return scope.class.members;
  const index = scope.parent.children.indexOf(scope);
  const counterparts = listEqualScopes(scope.parent).map((parent) => parent.children[index]);
  return counterparts.includes(undefined) ? [scope] : counterparts;
}

// Returns `scope` and the chain of descendants that each hold nearly all of its nodes, as a wrapper module does.
function listDominantScopes(scope) {
  const chain = [];
  for (let step = scope; step; ) {
    chain.push(step);
    step = step.children.find((child) => child.children.length && child.size >= DOMINANT_SHARE * scope.size);
  }
  return chain;
}
