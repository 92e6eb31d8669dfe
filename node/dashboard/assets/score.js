// A trainer's chance to deliver, shown with how little or much is known of it.

import { html, svg } from "./dom.js";
import { capital } from "./format.js";
import { badge } from "./parts.js";

const SAMPLES = 200;
const STANDING_TONES = { proven: "good", unproven: "warn", new: "plain" };

export const standing = (peer) => badge(STANDING_TONES[peer.standing], capital(peer.standing));

export const score = (peer) => [
  html("b", peer.score.toFixed(2)),
  html("span.note", ` ± ${peer.uncertainty.toFixed(2)}`),
];

/** The density of Beta(1 + successes, 1 + failures) from 0 to 1, with a mark at its mean. */
export function density({ successes, failures, score: mean }) {
  const chances = Array.from({ length: SAMPLES }, (_, at) => (at + 0.5) / SAMPLES);
  const logs = chances.map((p) => successes * Math.log(p) + failures * Math.log(1 - p));
  const peak = Math.max(...logs);
  const y = (at) => (100 - 95 * Math.exp(logs[at] - peak)).toFixed(1);
  const line = chances.map((p, at) => `${(100 * p).toFixed(2)},${y(at)}`).join(" ");
  return svg(
    "svg.density",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon.under", { points: `0,100 ${line} 100,100` }),
    svg("polyline.mean", { points: line }),
    svg("line.cursor", { x1: 100 * mean, x2: 100 * mean, y2: 100 }),
  );
}

export const belief = (peer) =>
  html(
    "figure.belief",
    density(peer),
    html(
      "figcaption.row.apart",
      html("span.note", "0"),
      html("span", html("span.note", "Chance to deliver "), score(peer)),
      html("span.note", "1"),
    ),
  );
