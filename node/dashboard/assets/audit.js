// What became of a job's work: the votes, the receipt and the money.

import { html } from "./dom.js";
import * as format from "./format.js";
import * as ui from "./parts.js";
import { hasManyTasks } from "./rounds.js";
import * as wording from "./wording.js";

export const outcomeBadge = (outcome, describe = wording.outcome) => {
  const isNeutral = ["undecided", "cancelled", "expired"].includes(outcome);
  const tone = outcome === "accepted" ? "good" : isNeutral ? "plain" : "bad";
  return ui.badge(tone, describe(outcome));
};

export function disputesCard(job) {
  if (!job.disputes?.length) return null;
  const row = (dispute) => [
    dispute.claimant ? ui.name(dispute.claimant) : "A verifier",
    html("span.prose", `That ${dispute.claim}`),
    ui.badge("plain", dispute.outcome ? format.words(dispute.outcome) : "Checking"),
    `${dispute.votes_for} to ${dispute.votes_against}`,
  ];
  return ui.card(
    "disputes",
    "Disputes",
    "Each is one claim, checked by a jury picked at random",
    ui.table(["Made by", "Claim", "Ruling", "For and against>"], job.disputes.map(row)),
  );
}

export function votesCard(job) {
  if (!job.votes?.length) return null;
  const isSharded = job.votes.some((vote) => vote.group > 0);
  const isRecomputed = job.audit.mode !== "none";
  const row = (vote) => [
    [
      ui.name(vote.verifier),
      isSharded && ui.note(`group ${vote.group + 1}`),
      vote.share !== undefined && ui.note(`share ${vote.share + 1}`),
      vote.on_appeal && ui.note("on appeal"),
    ],
    vote.vote
      ? outcomeBadge(vote.vote, wording.vote)
      : ui.badge("plain", job.verdict ? "No vote" : "Checking"),
    vote.reason && [
      isRecomputed && vote.distance !== null && wording.distance(vote.distance),
      ui.note(html("span.prose", vote.reason)),
    ],
    vote.judgement && wording.judgement(vote.judgement),
  ];
  return ui.card(
    "votes",
    hasManyTasks(job) ? `Votes on task ${format.taskName(job.task)}` : "Votes",
    "By verifiers picked at random",
    ui.table(["Verifier", "Vote", "What it found", "Its pay>"], job.votes.map(row)),
    isRecomputed &&
      ui.note(
        "Machines round differently, so a recomputed gradient need only match within a tolerance.",
      ),
  );
}

export function receiptCard(job, receipt) {
  if (job.state !== "finished") return null;
  const card = (...rest) => ui.card("receipt", "Receipt", ...rest);
  if (!receipt) return card(null, ui.note("Checking it against the files and the chain."));
  if (!receipt.valid) {
    return card(ui.badge("bad", "Does not verify"), html("p", `The fault: ${receipt.fault}.`));
  }
  const findings = [
    receipt.files.length > 0 && "The files are unchanged. ",
    receipt.votes_cast > 0 && `${receipt.votes_signed} of ${receipt.votes_cast} votes are signed. `,
    receipt.merges_repeated > 0 && "Merging again gave exactly the same weights. ",
    receipt.checked_on_chain
      ? "The chain records the same outcome and payments."
      : `It was checked offline only, as ${receipt.why_offline}.`,
  ];
  return card(
    receipt.checked_on_chain ? ui.badge("good", "Verified") : ui.badge("warn", "Verified offline"),
    html("p", findings),
    receipt.checked && assurance(receipt),
    ui.command(`peertune download ${job.job}`),
  );
}

/** So that no line breaks after a flag's dashes. */
const withFlags = (text) =>
  text.split(/(--[a-z]+)/).map((part, at) => (at % 2 ? html("span.name", part) : part));

function assurance(receipt) {
  const points = (tone, symbol, title, lines) =>
    html(
      "div",
      html("h3", title),
      html(
        "ul.points",
        { "data-tone": tone },
        lines.map((x) => html("li", ui.icon(symbol), html("span", withFlags(x)))),
      ),
    );
  const chance = ([share, caught]) =>
    html(
      "div",
      // Rounded down, so that nothing short of certain reads as 100%.
      html(
        "div.row.apart",
        ui.note(`${share} of steps`),
        format.percent(Math.floor(1000 * caught) / 1000),
      ),
      ui.meter(caught, `The chance of catching ${share} of steps faked`),
    );
  return [
    html(
      "div.halves",
      points("good", "tick", "What the audit saw", receipt.checked),
      points("warn", "dash", "What it could not see", receipt.not_seen),
    ),
    html(
      "div",
      html("h3", "The chance of catching a trainer who faked"),
      html("div.chances", Object.entries(receipt.catch_chance).map(chance)),
    ),
  ];
}

export function paymentsCard(job) {
  if (!job.deposits?.length) return null;
  const party = (address, role) => [format.capital(role), " ", ui.name(address)];
  const paidIn = job.deposits.map((each) => [
    party(each.from, each.role),
    wording.deposit(each.kind),
    ui.money(each.amount, format.evenCoins),
  ]);
  const paidOut = job.payments.map((each) => [
    party(each.to, each.role),
    wording.payment(each.purpose),
    ui.money(each.amount, format.evenCoins),
  ]);
  const failure = (task) =>
    ui.note(`An earlier task, ${format.taskName(task.task)}: ${task.reason}.`);
  return ui.card(
    "payments",
    hasManyTasks(job) ? `Payments of task ${format.taskName(job.task)}` : "Payments",
    job.gas_used ? `Transaction fees, all parties: ${format.count(job.gas_used)} gas` : null,
    !hasManyTasks(job) && job.earlier_tasks.map(failure),
    job.quality === 0 &&
      ui.note(
        "The loss fell too little to earn a bonus. The agreed training was done, ",
        "so the trainer gets its bid.",
      ),
    html("div.even", ui.table(["Paid in by", "As", "Coins>"], paidIn)),
    paidOut.length > 0 && html("div.even", ui.table(["Paid out to", "For", "Coins>"], paidOut)),
  );
}
