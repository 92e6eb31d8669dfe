// Follows the node, and draws the view that the address names.

import { RequestError, get, takeToken } from "./api.js";
import { html, patch } from "./dom.js";
import * as format from "./format.js";
import { chosenJob, jobsView } from "./jobs.js";
import * as ui from "./parts.js";
import { peersView } from "./peers.js";
import { Timeline } from "./timeline.js";
import { walletView } from "./wallet.js";

const POLL_MS = 2000;
const BETWEEN_LINES_MS = 200;
const VIEWS = new Map([
  ["jobs", { draw: jobsView, needs: ["node", "jobs"] }],
  ["peers", { draw: peersView, needs: ["node", "reputation", "peers"] }],
  ["wallet", { draw: walletView, needs: ["node", "wallet"] }],
]);

const state = {
  view: "jobs",
  item: "", // The job or the trainer that the address names.
  data: {}, // The latest answers, by route.
  failures: new Map(), // By what ran into them.
  timeline: null,
  receipt: null,
  cursor: null,
  point(cursor) {
    if (cursor === state.cursor) return;
    state.cursor = cursor;
    draw();
  },
};
let visit = new AbortController();

function navigate() {
  takeToken();
  const [, view, item = ""] = location.hash.split("/");
  Object.assign(state, { view: VIEWS.has(view) ? view : "jobs", item });
  visit.abort();
  visit = new AbortController();
  state.data.trainer = null;
  state.failures.clear();
  forgetJob();
  watch(visit.signal);
  draw();
}

function forgetJob() {
  Object.assign(state, { timeline: null, receipt: null, cursor: null });
  state.failures.delete("timeline");
  state.failures.delete("receipt");
}

function watch(signal) {
  const { view, item } = state;
  let followed = null;
  let following = new AbortController();

  function follow(job) {
    if (job && job.job !== followed) {
      following.abort();
      following = new AbortController();
      followed = job.job;
      forgetJob();
      followJob(job, AbortSignal.any([signal, following.signal]));
    }
  }

  repeat("view", POLL_MS, signal, async () => {
    const { needs } = VIEWS.get(view);
    const answers = await Promise.all(needs.map((route) => get(`/${route}`, signal)));
    signal.throwIfAborted();
    needs.forEach((route, at) => (state.data[route] = answers[at]));
    if (view === "jobs") follow(chosenJob(state.data.jobs.jobs, item));
    if (view === "peers" && item) {
      const isFirst = !state.data.trainer;
      state.data.trainer = await get(`/reputation?peer=${encodeURIComponent(item)}`, signal);
      if (isFirst) scrollTo(0, 0);
    }
  });
}

async function followJob(job, signal) {
  const route = `/jobs/${encodeURIComponent(job.job)}`;
  const timeline = (state.timeline = new Timeline());
  await repeat("timeline", BETWEEN_LINES_MS, signal, async () => {
    timeline.add(await get(`${route}/lines?start=${timeline.seen}`, signal));
    return timeline.ended;
  });
  await repeat("receipt", POLL_MS, signal, async () => {
    const { state: latest } = chosenJob(state.data.jobs.jobs, job.job);
    if (latest === "finished") state.receipt = await get(`${route}/receipt`, signal);
    return latest === "finished" || latest === "abandoned";
  });
}

/** Run `step` until it returns true or `signal` aborts. A hidden page asks the node nothing. */
async function repeat(name, pauseMs, signal, step) {
  while (!signal.aborted) {
    let isDone = false;
    try {
      isDone = await step();
      state.failures.delete(name);
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof RequestError)) throw error;
      state.failures.set(name, error);
      isDone = error.kind === "locked" || error.kind === "refused"; // Only a new link helps.
    }
    draw();
    if (isDone) return;
    await new Promise((wake) => setTimeout(wake, state.failures.has(name) ? POLL_MS : pauseMs));
    while (document.hidden) {
      await new Promise((wake) =>
        document.addEventListener("visibilitychange", wake, { once: true }),
      );
    }
  }
}

function draw() {
  const failure = state.failures.get("view") ?? [...state.failures.values()][0];
  const skip = html(
    "button.skip",
    { onclick: () => document.querySelector("main").focus() },
    "Skip to content",
  );
  const main = html("main", { tabindex: -1 }, content(failure));
  document.title = `${format.capital(state.view)} · peertune`;
  patch(document.getElementById("app"), [skip, topBar(failure), main]);
}

function topBar(failure) {
  const { node } = state.data;
  const link = (view) =>
    html(
      "a",
      { href: `#/${view}`, "aria-current": view === state.view && "page" },
      format.capital(view),
    );
  const nodeStatus = () => {
    if (failure?.kind === "stopped") return ui.badge("bad", "Not answering");
    if (!node || isLockedOut(failure)) return null;
    return [
      html("span.wide", html("span.note", "Block "), format.count(node.block)),
      html("span.wide", html("span.note", "Balance "), ui.money(node.balance)),
      ui.badge(node.peers ? "good" : "warn", format.counted(node.peers, "peer")),
    ];
  };
  return html(
    "header.top",
    html("div.brand", html("img", { src: "/assets/icon.svg", alt: "" }), html("span", "peertune")),
    html("nav", { "aria-label": "Views" }, [...VIEWS.keys()].map(link)),
    html("div.node-status", nodeStatus()),
  );
}

const isLockedOut = (failure) => failure?.kind === "locked" || failure?.kind === "refused";

function content(failure) {
  if (isLockedOut(failure)) return lockedOut(failure);
  const view = VIEWS.get(state.view);
  const isLoaded = view.needs.every((route) => state.data[route]);
  if (failure?.kind === "stopped" && !isLoaded) {
    return ui.empty("power", "The node is not answering", ui.note(restartAdvice()));
  }
  const stale = () => [
    "The node is not answering, so this is what it last said. ",
    restartAdvice(),
  ];
  const alert = failure && html("p.alert", failure.kind === "stopped" ? stale() : failure.message);
  return [
    html("div", { role: "status" }, alert),
    html("div", { id: `${state.view}-view` }, isLoaded && view.draw(state)),
  ];
}

const restartAdvice = () => [
  "If it has stopped, its jobs and funds are kept: start it with ",
  html("code", "peertune node"),
  ", then run ",
  html("code", "peertune dashboard"),
  ".",
];

function lockedOut({ kind }) {
  return ui.empty(
    "lock",
    kind === "locked" ? "This page needs the node's token" : "The node refused this token",
    ui.note("The token keeps other users and sites out. This prints a link that carries it:"),
    ui.command("peertune dashboard"),
    ui.note("Add ", html("code", "--home DIR"), " if the node has a home of its own."),
  );
}

addEventListener("hashchange", navigate);
navigate();
