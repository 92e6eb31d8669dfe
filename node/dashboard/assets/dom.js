// Every element on the page is made here, and a string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = ["onclick", "onkeydown", "onpointermove", "onpointerleave", "onblur"];
// Control and format characters could hide or reorder the text around them.
const UNPRINTABLE = /(?!\n)[\p{Cc}\p{Cf}]/gu;

const printable = (text) => String(text).replace(UNPRINTABLE, "\ufffd");

/** `html("p.note", {title}, "text", child)`. The attributes may be left out. */
export const html = (name, ...rest) => build((tag) => document.createElement(tag), name, rest);
export const svg = (name, ...rest) =>
  build((tag) => document.createElementNS(SVG, tag), name, rest);

function build(create, name, rest) {
  const [tag, ...classes] = name.split(".");
  const element = create(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(key)) element[key] = value;
    else if (isShown(value)) element.setAttribute(key, printable(value));
  }
  for (const child of rest.flat(Infinity).filter(isShown)) {
    element.append(child instanceof Node ? child : printable(child));
  }
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

/** Make `parent` hold `wanted`, changing only what differs, so focus and selections survive. */
export function patch(parent, wanted) {
  wanted.forEach((fresh, at) => {
    const here = parent.childNodes[at] ?? null;
    const old = fresh.id ? [...parent.children].find((child) => child.id === fresh.id) : here;
    if (old?.nodeName !== fresh.nodeName || old.id !== fresh.id) {
      parent.insertBefore(fresh, here);
      return;
    }
    // Moving a node would take its focus away, so those before it go instead.
    while (parent.childNodes[at] !== old) parent.childNodes[at].remove();
    update(old, fresh);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const handler of HANDLERS) old[handler] = fresh[handler];
  patch(old, [...fresh.childNodes]);
}
