// Trainers as this node sees them, the evidence on one, and who is connected.

import { html } from "./dom.js";
import * as format from "./format.js";
import * as ui from "./parts.js";
import { belief, density, score, standing } from "./score.js";

const SHOWN_EVIDENCE = 40;
const CONDUCT_TONES = { delivered: "good", vanished: "bad", rejected: "bad" };

export function peersView({ data }) {
  return html(
    "div.stack",
    ui.heading(
      "Peers",
      "Each node forms its own view, from its own tasks and from peers it trusts.",
    ),
    data.trainer && evidenceCard(data.trainer),
    trainersCard(data.reputation),
    connectedCard(data.peers.peers),
    ownCard(data.node),
  );
}

function trainersCard({ peers, attestations }) {
  const row = (peer) => [
    ui.trainerLink(peer.address),
    html("div.row", density(peer), html("span", score(peer))),
    standing(peer),
    peer.successes.toFixed(1),
    peer.failures.toFixed(1),
    peer.speed && format.rounded(peer.speed),
    peer.staked ? "Yes" : "No",
  ];
  const headings = ["Trainer", "Chance to deliver", "Record", "Delivered>", "Failed>", "Speed>"];
  return ui.card(
    "trainers",
    "Trainers",
    `From ${format.counted(attestations, "signed report")}`,
    peers.length
      ? [
          ui.table([...headings, "Staked>"], peers.map(row)),
          ui.note(
            "Tasks are weighted by their age and by who reported them. Speed is in tokens a ",
            "second, scaled to a model of a billion parameters. Only a trainer that is staked, ",
            "meaning that it has locked a deposit, can bid. Choose one to see the evidence.",
          ),
        ]
      : ui.note("No trainer has joined this network yet."),
  );
}

function evidenceCard(peer) {
  const shown = peer.evidence.slice(-SHOWN_EVIDENCE).reverse();
  const row = (each) => [
    format.date(each.time),
    html("span.name", { title: each.task }, format.taskName(each.task)),
    ui.badge(CONDUCT_TONES[each.conduct] ?? "warn", format.capital(each.conduct)),
    each.own ? "This node" : ui.name(each.author),
    each.weight.toFixed(2),
  ];
  return ui.card(
    "evidence",
    `Evidence on ${format.short(peer.address)}`,
    html("a", { href: "#/peers" }, "Close"),
    html(
      "div.halves",
      belief(peer),
      ui.facts(
        ["Record", standing(peer)],
        ["Address", html("span.name.whole", peer.address)],
        peer.peer_id && ["Peer ID", html("span.name.whole", peer.peer_id)],
        ["Its reports get", `${format.percent(peer.trust)} of this node's trust`],
      ),
    ),
    shown.length
      ? ui.table(["When", "Task", "How it ended", "Reported by", "Weight>"], shown.map(row))
      : ui.note("This node has no report of any task that it trained."),
    shown.length < peer.evidence.length &&
      ui.note(`The last ${shown.length} of ${format.count(peer.evidence.length)}.`),
  );
}

function connectedCard(peers) {
  const row = (peer) => [
    html("span.name.whole", peer.peer_id),
    peer.address ? ui.name(peer.address) : html("span.note", "Not registered"),
    peer.roles.length ? format.capital(peer.roles.join(" and ")) : null,
    ui.money(peer.staked),
  ];
  return ui.card(
    "connected",
    "Connected",
    format.counted(peers.length, "peer"),
    peers.length
      ? ui.table(["Peer ID", "Address", "Roles", "Coins staked>"], peers.map(row))
      : ui.note("No peer is connected, so no trainer can learn of this node's jobs."),
  );
}

function ownCard(node) {
  return ui.card(
    "own",
    "This node",
    format.capital(node.roles.join(", ")),
    ui.note("Others can join the network through it:"),
    node.multiaddrs.map((address) => ui.command(`peertune node --bootstrap ${address}`)),
  );
}
