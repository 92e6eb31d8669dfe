// The loss curve. Positions are percentages, so it fits any width without being measured.

import { html, svg } from "./dom.js";
import { count, loss } from "./format.js";

const MAX_DRAWN = 1200;
const SMOOTHING_SHARE = 0.06; // Of the points, on each side.
const MAX_AVERAGED = 1e6; // One absurd report would round every later loss out of the sums.
const KEYS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -1e9, End: 1e9 };

/** `cursor` is the index of the point being read, or null. `point` moves it. */
export function lossChart(reported, steps, { isLive, cursor, point }) {
  const points = smoothed(reported);
  const drawn = thinned(points);
  const losses = drawn.flatMap((each) => [each.loss, each.mean]);
  const levels = ticks(Math.min(...losses), Math.max(...losses));
  const [low, high] = [levels[0], levels.at(-1)];
  const span = Math.max(steps, points.at(-1).step);
  const x = (step) => ((100 * step) / span).toFixed(2);
  const y = (value) => ((100 * (high - value)) / (high - low)).toFixed(2);
  const line = (key) => drawn.map((each) => `${x(each.step)},${y(each[key])}`).join(" ");
  const index = Math.min(cursor ?? Infinity, points.length - 1);
  const read = points[index];

  const handlers = {
    onpointermove(event) {
      const box = event.currentTarget.getBoundingClientRect();
      const step = (span * (event.clientX - box.left)) / box.width;
      const next = points.findIndex((each) => each.step >= step - 0.5);
      point(next < 0 ? points.length - 1 : next);
    },
    onkeydown(event) {
      if (!Object.hasOwn(KEYS, event.key)) return;
      event.preventDefault();
      point(Math.max(0, Math.min(points.length - 1, index + KEYS[event.key])));
    },
    onpointerleave: () => point(null),
    onblur: () => point(null),
  };
  const slider = {
    tabindex: 0,
    role: "slider",
    "aria-label": "Training loss by step",
    "aria-valuemin": points[0].step,
    "aria-valuemax": points.at(-1).step,
    "aria-valuenow": read.step,
    "aria-valuetext": `Step ${read.step}, loss ${loss(read.loss)}`,
  };
  const plot = svg(
    "svg.plot",
    { ...slider, ...handlers },
    svg(
      "g.levels",
      levels.map((value) => level(value, `${y(value)}%`)),
    ),
    svg(
      "g.steps",
      ticks(0, span, 1)
        .filter((step) => step <= span)
        .map((step) => svg("text", { x: `${x(step)}%`, y: "100%", dy: 20 }, count(step))),
    ),
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      svg("polygon.under", {
        points: `${x(drawn[0].step)},100 ${line("mean")} ${x(drawn.at(-1).step)},100`,
      }),
      svg("polyline.raw", { points: line("loss") }),
      svg("polyline.mean", { points: line("mean") }),
    ),
    svg(
      "g",
      cursor !== null &&
        svg("line.cursor", { x1: `${x(read.step)}%`, x2: `${x(read.step)}%`, y2: "100%" }),
    ),
    svg("circle.tip", {
      cx: `${x(read.step)}%`,
      cy: `${y(read.mean)}%`,
      r: 4,
      "data-live": isLive && cursor === null,
    }),
  );
  const legend = html(
    "figcaption",
    html("span", "Step ", html("b", count(read.step))),
    html("span.key.raw", "Loss ", html("b", loss(read.loss))),
    html("span.key.mean", "Moving average ", html("b", loss(read.mean))),
  );
  return html("figure.chart", legend, plot);
}

function level(value, y) {
  const label = value < 1e4 ? String(Number(value.toPrecision(5))) : value.toExponential(1);
  return [svg("line", { x2: "100%", y1: y, y2: y }), svg("text", { x: -10, y, dy: 4 }, label)];
}

/** A centred mean, which does not lag behind the fall at the start. */
function smoothed(points) {
  const sums = [0];
  for (const { loss } of points) sums.push(sums.at(-1) + Math.min(loss, MAX_AVERAGED));
  const widest = Math.ceil(SMOOTHING_SHARE * points.length);
  return points.map(({ step, loss }, at) => {
    const reach = Math.min(widest, at);
    const [from, to] = [at - reach, Math.min(points.length, at + reach + 1)];
    return { step, loss, mean: (sums[to] - sums[from]) / (to - from) };
  });
}

/** Keeps each stretch's lowest and highest loss, so that no spike is lost. */
function thinned(points) {
  if (points.length <= MAX_DRAWN) return points;
  const size = Math.ceil((2 * points.length) / MAX_DRAWN);
  const kept = [points[0]];
  for (let at = 1; at < points.length; at += size) {
    const stretch = points.slice(at, at + size);
    const lowest = stretch.reduce((a, b) => (b.loss < a.loss ? b : a));
    const highest = stretch.reduce((a, b) => (b.loss > a.loss ? b : a));
    kept.push(...(lowest.step < highest.step ? [lowest, highest] : [highest, lowest]));
  }
  return [...kept, points.at(-1)];
}

/** At least two round numbers, which cover the range in about five gaps. */
function ticks(least, most, finest = 1e-3) {
  const rough = Math.max((most - least) / 5, most / 1000, finest);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((each) => each * unit >= 0.8 * rough);
  const first = Math.floor(least / gap);
  const gaps = Math.max(1, Math.ceil(most / gap) - first);
  return Array.from({ length: gaps + 1 }, (_, at) => (first + at) * gap);
}
