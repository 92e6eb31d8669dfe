// The pieces that every view is made of.

import { html, svg } from "./dom.js";
import { coins, short } from "./format.js";

const ICONS = {
  tick: "M3.5 8.5l3 3 6-7",
  cross: "M4.5 4.5l7 7m0-7l-7 7",
  dash: "M4.5 8h7",
  curve: "M2 2v12h12M4.5 4c1 5 3.5 7 9 7.5",
  lock: "M3.5 7.5h9v6h-9zM5.5 7.5v-2.5a2.5 2.5 0 0 1 5 0v2.5",
  power: "M8 2v6M4.7 4.3a5 5 0 1 0 6.6 0",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

/** `tone` is "good", "bad", "warn", "live" or "plain". */
export const badge = (tone, text) => html("span.badge", { "data-tone": tone }, text);
export const note = (...text) => html("p.note", text);
export const command = (text) => html("code.command", text);
export const name = (whole) => html("span.name", { title: whole }, short(whole));
export const money = (decimal, form = coins) =>
  html("span.money", { title: decimal }, form(decimal));

export const trainerLink = (address) =>
  html(
    "a.name",
    { href: `#/peers/${encodeURIComponent(address)}`, title: address },
    short(address),
  );

export const card = (id, title, aside, ...body) =>
  html(
    "section.card",
    { id, "aria-label": title },
    html("header", html("h2", title), aside && html("div.aside", aside)),
    body,
  );

export const heading = (title, text) => html("header.heading", html("h1", title), note(text));

export const empty = (symbol, title, ...body) =>
  html("section.empty", icon(symbol), html("h1", title), body);

/** Each tile is a label, a figure and a remark. */
export const tiles = (...each) =>
  html(
    "dl.tiles",
    each.map(([label, figure, remark]) =>
      html("div", html("dt", label), html("dd.figure", figure ?? "–"), html("dd.note", remark)),
    ),
  );

export const facts = (...pairs) =>
  html(
    "dl.facts",
    pairs
      .filter(Boolean)
      .map(([label, value]) => html("div", html("dt", label), html("dd", value))),
  );

/** A heading that ends in ">" is a column of numbers. On a narrow screen, rows become lists. */
export function table(headings, rows) {
  const labels = headings.map((each) => each.replace(/>$/, ""));
  const kind = (at) => (headings[at].endsWith(">") ? ".number" : "");
  const cell = (value, at) =>
    html(
      `td${kind(at)}`,
      { "data-label": labels[at], "data-empty": value === null },
      html("div", value ?? "–"),
    );
  return html(
    "table",
    html(
      "thead",
      html(
        "tr",
        labels.map((label, at) => html(`th${kind(at)}`, label)),
      ),
    ),
    html(
      "tbody",
      rows.map((row) => html("tr", row.map(cell))),
    ),
  );
}

export const meter = (share, label) =>
  html("progress", { value: share.toFixed(4), max: 1, "aria-label": label });
