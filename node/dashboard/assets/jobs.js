// The list of jobs, and one job from its bids to its payments.

import { disputesCard, paymentsCard, receiptCard, votesCard } from "./audit.js";
import { lossChart } from "./chart.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import * as ui from "./parts.js";
import { hasManyTasks, roundsCard } from "./rounds.js";
import { belief, standing } from "./score.js";

const PHASES = {
  open: ["Taking bids", 1],
  assigned: ["Hiring", 1],
  training: ["Training", 2],
  checking: ["Being checked", 3],
  closed: ["Collecting", 4],
};
const VERDICT_TONES = { accepted: "good", rejected: "bad", undecided: "warn" };
const MILESTONES = ["posted", "assigned", "step", "committed", "verdict", "closed", "checkpoint"];
const SETBACKS = [
  "lapse",
  "challenged",
  "diverged",
  "appeal",
  "dispute",
  "trouble",
  "silent_chain",
  "abandoned",
];
const STAGE_ICONS = { done: "tick", failed: "cross", skipped: "dash" };

const isLive = (job) => job.state === "running" || job.state === "cancelling";

/** The one that the address names, or else the newest. */
export const chosenJob = (jobs, id) => (id ? jobs.find((job) => job.job === id) : jobs.at(-1));

export function jobsView(state) {
  const { jobs } = state.data.jobs;
  if (!jobs.length) return noJobs(state.data.node);
  const job = chosenJob(jobs, state.item);
  const list = html(
    "nav.jobs",
    { "aria-label": "Jobs" },
    jobs.toReversed().map((each) => jobLink(each, each === job)),
  );
  const missing = () => ui.empty("curve", "No such job", ui.note("Choose one from the list."));
  return html("div.split", list, job ? jobDetail(job, state) : missing());
}

function noJobs(node) {
  return ui.empty(
    "curve",
    "No jobs yet",
    ui.note("Submit one, and watch it here from the first bid to the last payment."),
    ui.command("peertune submit FILE --model MODEL"),
    node.roles.length > 1 &&
      ui.note(
        "This node's work for others is in its ",
        html("a", { href: "#/wallet" }, "wallet"),
        ".",
      ),
  );
}

function jobLink(job, isChosen) {
  const href = `#/jobs/${encodeURIComponent(job.job)}`;
  const done = job.phase === "training" ? job.progress?.steps_done : undefined;
  return html(
    "a",
    { id: `job-${job.job}`, href, "aria-current": isChosen && "true" },
    html("strong", format.fileName(job.data_file)),
    html("span.note", format.fileName(job.model)),
    html("span.row", status(job), html("span.note", format.date(job.created_at))),
    done !== undefined && ui.meter(done / job.steps, "Steps done"),
  );
}

function status(job) {
  if (job.state === "cancelling") return ui.badge("warn", "Cancelling");
  if (isLive(job)) return ui.badge("live", PHASES[job.phase]?.[0] ?? "Posting");
  if (job.verdict === "accepted" && !job.complete) return ui.badge("warn", "Stopped early");
  return ui.badge(VERDICT_TONES[job.verdict] ?? "plain", format.capital(job.verdict ?? job.state));
}

function jobDetail(job, state) {
  const { timeline } = state;
  return html(
    "article.stack",
    { id: `detail-${job.job}` },
    html(
      "header.heading",
      html("div.row", html("h1", format.fileName(job.data_file)), status(job)),
      ui.note(html("bdi", format.fileName(job.model)), " · job ", html("span.name", job.job)),
    ),
    job.reason && job.verdict !== "accepted" && html("p.alert", `${format.capital(job.reason)}.`),
    job.why_stopped &&
      html("p.alert", `This is the adapter at step ${job.steps_done}, as ${job.why_stopped}.`),
    !hasManyTasks(job) && stages(job, timeline),
    figures(job, timeline),
    html(
      "div.columns",
      html(
        "div.stack",
        curveCard(job, state),
        roundsCard(job),
        votesCard(job),
        disputesCard(job),
        receiptCard(job, state.receipt),
        paymentsCard(job),
      ),
      html("div.stack", trainerCard(job), timelineCard(timeline), recipeCard(job)),
    ),
  );
}

function stages(job, timeline) {
  const now = isLive(job) ? (PHASES[job.phase]?.[1] ?? 0) : null;
  const wasChecked = job.votes?.length > 0;
  const each = [
    ["Budget held", "posted", Boolean(job.task)],
    ["Bids", "assigned", Boolean(job.trainer)],
    ["Training", "committed", typeof job.steps_done === "number"],
    ["Audit", "verdict", wasChecked],
    ["Payment", "closed", Boolean(job.verdict)],
  ];
  const stage = ([label, kind, happened], at) => {
    let progress = happened ? "done" : "skipped";
    if (now !== null) progress = at < now ? progress : at === now ? "now" : "ahead";
    if (kind === "verdict" && progress === "done" && job.verdict !== "accepted")
      progress = "failed";
    const time = progress === "done" && timeline?.reached.get(kind);
    return html(
      "li",
      { "data-progress": progress, "aria-current": progress === "now" && "step" },
      html("span.mark", STAGE_ICONS[progress] && ui.icon(STAGE_ICONS[progress])),
      html("strong", label),
      html("span.note", time ? format.clock(time) : progress === "ahead" ? "" : progress),
    );
  };
  return html("ol.stages", { "aria-label": "Stages" }, each.map(stage));
}

function figures(job, timeline) {
  const reported = timeline?.points.at(-1)?.step ?? 0;
  const done = hasManyTasks(job) && isLive(job) ? reported : (job.steps_done ?? reported);
  const etaS = job.phase === "training" && job.progress?.eta_s;
  const tasks = hasManyTasks(job) ? [...job.earlier_tasks, job] : [job];
  const votes = tasks.flatMap((task) => task.votes ?? []);
  const accepting = votes.filter((vote) => vote.vote === "accepted").length;
  const audits = {
    sample: `${format.counted(job.audit.steps, "step")} to recompute`,
    full: "every step to recompute",
    none: "no step is recomputed",
  };
  return ui.tiles(
    ["Held-out loss", ...lossFigure(job, isLive(job) ? "measured after training" : "not measured")],
    ...(job.evaluation ? [["Loss on your eval file", ...lossFigure(job.evaluation)]] : []),
    [
      "Steps",
      [format.count(done), html("small", ` of ${format.count(job.steps)}`)],
      etaS ? `about ${format.duration(etaS)} left` : `${format.count(job.tokens)} tokens planned`,
    ],
    [
      "Votes to accept",
      votes.length ? [accepting, html("small", ` of ${votes.length}`)] : null,
      isLive(job) ? audits[job.audit.mode] : `audit: ${job.audit.mode}`,
    ],
    costFigure(job),
  );
}

function lossFigure({ loss_before: before, loss_after: after }, otherwise) {
  if (!before) return [null, otherwise];
  const tone = after < before ? "good" : "bad";
  return [
    [format.loss(after), " ", ui.badge(tone, format.change(before, after))],
    `from ${format.loss(before)} before training`,
  ];
}

function costFigure(job) {
  const budget = format.coins(job.budget);
  if (isLive(job)) return ["Estimate", ui.money(job.estimate), `coins, of a budget of ${budget}`];
  const own = (key) =>
    [...job.earlier_tasks, job]
      .flatMap((task) => task[key] ?? [])
      .filter((each) => each.role === "requester")
      .map((each) => each.amount);
  const cost = format.total([...own("deposits"), ...own("payments").map((each) => `-${each}`)]);
  return [
    cost < 0 ? "Compensation" : "Cost",
    format.coins(Math.abs(cost)),
    `coins, plus transaction fees; budget ${budget}`,
  ];
}

function curveCard(job, { timeline, cursor, point }) {
  const waiting = isLive(job) ? "The curve starts with the first step." : "No step was reported.";
  return ui.card(
    "curve",
    "Training loss",
    "As the trainer reports it",
    timeline?.points.length
      ? lossChart(timeline.points, job.steps, { isLive: job.phase === "training", cursor, point })
      : html("div.blank", ui.note(timeline?.seen ? waiting : "")),
  );
}

function trainerCard(job) {
  const choice = job.choices.at(-1);
  if (!choice) return null;
  return ui.card(
    "trainer",
    "Why this trainer",
    format.counted(choice.bids, "bid"),
    html(
      "div.row.apart",
      html("div", ui.trainerLink(choice.trainer), " ", standing(choice)),
      html("span", html("span.note", "bid "), ui.money(choice.price)),
    ),
    html("p", choice.why),
    choice.standing !== "new" && belief(choice),
  );
}

function timelineCard(timeline) {
  const event = ({ kind, text, time }) => {
    const tone = SETBACKS.includes(kind) ? "warn" : MILESTONES.includes(kind) ? "live" : "plain";
    const when = time ? html("time", { title: format.date(time) }, format.clock(time)) : null;
    return html("li", { "data-tone": tone }, html("span", text), when);
  };
  return ui.card("timeline", "Timeline", null, html("ol.timeline", timeline?.events.map(event)));
}

function recipeCard(job) {
  const { recipe, bounds } = job;
  const isOpen = bounds && !job.steps_done;
  return ui.card(
    "recipe",
    "Data and settings",
    null,
    ui.facts(
      ["Rows", `${format.count(job.rows)}, with ${job.held_out_rows} held out`],
      ["Format", job.shape],
      ["Batch", format.counted(recipe.batch_size, "row")],
      ["LoRA", `rank ${recipe.rank}, alpha ${recipe.alpha}`],
      [
        "Learning rate",
        isOpen
          ? `${bounds.min_learning_rate} to ${bounds.max_learning_rate}, the trainer's choice`
          : `${recipe.learning_rate}, ${recipe.schedule}`,
      ],
      ["Precision", recipe.precision],
    ),
    job.why_precision && ui.note(`The precision is ${job.precision}, because ${job.why_precision}.`),
    job.notes.map((text) => ui.note(text)),
  );
}
