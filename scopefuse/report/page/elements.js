// DOM helpers. Text from the model only ever becomes a text node or an attribute value.

const ROWS_PER_PAGE = 150;

const byId = (id) => document.getElementById(id);
const formatNumber = (number) => number.toLocaleString("en");
const formatCount = (number, noun) => `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;
const maskIndices = (name) => name.replace(/\d+/g, "*");

// Attributes named `on...` are handlers. Attributes and children that are undefined or false are left out.
function createElement(tag, attributes = {}, ...children) {
  const element = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child !== undefined && child !== false));
  return element;
}

const createCountBadge = (count) => count > 1 && createElement("span", { class: "count" }, `×${formatNumber(count)}`);

// Appends a page of `items`, from index `start`, and a button for the next page.
function appendPage(parent, items, createItem, start = 0) {
  const end = start + ROWS_PER_PAGE;
  parent.append(...items.slice(start, end).map((item) => createItem(item)));
  if (end < items.length) {
    const button = createElement("button", { class: "more" }, `${formatNumber(items.length - end)} more…`);
    button.onclick = () => {
      button.remove();
      appendPage(parent, items, createItem, end);
    };
    parent.append(button);
  }
  return parent;
}

// The elements in `container` that match `selector` share one tab stop, and the arrow keys move between them.
function enableArrowKeys(container, selector) {
  container.addEventListener("focusin", ({ target }) => {
    if (!target.matches(selector)) return;
    for (const element of container.querySelectorAll(`${selector}[tabindex="0"]`)) element.tabIndex = -1;
    target.tabIndex = 0;
  });
  container.addEventListener("keydown", (event) => {
    const elements = [...container.querySelectorAll(selector)];
    const index = elements.indexOf(event.target);
    const nextIndex = { ArrowDown: index + 1, ArrowUp: index - 1, Home: 0, End: elements.length - 1 }[event.key];
    if (index < 0 || nextIndex === undefined) return;
    event.preventDefault();
    elements[nextIndex]?.focus();
  });
}
