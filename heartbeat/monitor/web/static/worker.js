// The panel of one worker.

import { ask } from "./api.js";
import { phaseChart, rateChart, timeline } from "./charts.js";
import { $, badge, fill, flagBadge, h } from "./dom.js";
import { link, place } from "./place.js";
import { offerStacks } from "./stacks.js";
import { clock, integer, number, seconds, spell } from "./words.js";

const CHANGES = 30;

let open = null;

export function drawWorker() {
  const { group, worker } = place();
  if (open?.group === group && open.worker === worker) return;
  const opener = open?.opener ?? { element: document.activeElement, top: scrollY };
  const covered = !$("fleet").offsetParent; // On a narrow screen the panel takes the place of the map.
  open = worker ? { group, worker, opener } : null;
  $("worker").hidden = !open;
  document.body.classList.toggle("with-worker", !!open);
  if (!open) {
    if (covered) scrollTo(0, opener.top);
    return opener.element?.focus({ preventScroll: true });
  }
  if (!$("fleet").offsetParent) scrollTo(0, 0);
  fill($("worker-name"), worker, h("small", { class: "quiet" }, ` in ${group}`));
  fill($("verdict"), h("p", { class: "quiet" }, "Loading…"));
  $("details").hidden = true;
  offerStacks(group, worker);
  $("worker").focus({ preventScroll: true });
  refreshWorker();
}

export async function refreshWorker() {
  const asked = open;
  if (!asked || asked.busy) return;
  asked.busy = true;
  const answer = await ask("worker", { group: asked.group, worker: asked.worker }).catch((error) => error);
  asked.busy = false;
  if (asked !== open) return;
  if (!(answer instanceof Error)) return show(answer);
  $("details").hidden = true;
  fill($("verdict"), h("p", {}, answer.status === 404 ? "This worker is not listed, or no longer." : `No answer: ${answer.message}`));
}

function facts(worker, now) {
  const ago = (time) => `${spell(now - seconds(time))} ago`;
  const milliseconds = (time) => `${number(1000 * time)} ms`;
  const stepped = worker.step != null;
  const saved = worker.checkpoint_step == null ? "" : `step ${integer(worker.checkpoint_step)}, `;
  return [
    ["Stuck at", worker.location && h("code", {}, worker.location)],
    ...worker.causes.map((cause) => ["Cause", cause.sentence]),
    ["Step", stepped && `${integer(worker.step)} (${number(worker.steps_per_second)}/s)`],
    ["Phase", worker.phase],
    ["Last progress", worker.last_progress && ago(worker.last_progress)],
    ["Work in a step", worker.compute_seconds && milliseconds(worker.compute_seconds)],
    ["Wait for peers", worker.compute_seconds && milliseconds(worker.wait_seconds)],
    ["Slower by", worker.straggler_factor && `${number(worker.straggler_factor)}×`],
    ["Not finite from", worker.nonfinite_step != null && `step ${integer(worker.nonfinite_step)}`],
    ["Last checkpoint", worker.checkpoint_time && saved + ago(worker.checkpoint_time)],
    ["Work", worker.work_completed != null && `${integer(worker.work_completed)} completed, ${integer(worker.work_failed)} failed`],
    ["Host", worker.host],
    ["Agent", worker.agent],
    ["Process", worker.pid && String(worker.pid)],
    ["Restarts", integer(worker.restarts)],
    ...Object.entries(worker.attributes).map(([name, value]) => [name, h("code", {}, value)]),
    ...Object.entries(worker.numbers).map(([name, value]) => [name, number(value)]),
  ].filter(([, value]) => value);
}

function change(event) {
  const what = event.kind === "state" ? badge(event.state) : h("span", { class: "badge" }, event.kind);
  const flags = event.kind === "flag" && (event.flags.join(", ") || "none");
  return h("li", {}, h("time", {}, clock(seconds(event.time))), what, h("span", {}, flags || event.reason));
}

function show({ time, worker, events, rates }) {
  const since = seconds(worker.since);
  const peers = worker.waiting_for.slice(0, 12).map((name) => h("a", { class: "chip", href: link({ worker: name }) }, name, " ›"));
  fill(
    $("verdict"),
    h(
      "p",
      { class: "about" },
      badge(worker.state),
      worker.flags.map(flagBadge),
      h("span", { class: "quiet" }, `since ${clock(since)} (${spell(time - since)})`),
    ),
    h("p", { class: "reason" }, worker.reason),
    peers.length > 0 && h("p", { class: "culprits" }, "Waiting for", peers),
  );
  fill($("facts"), facts(worker, time).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
  fill($("timeline"), timeline(worker, events, time));
  fill($("changes"), events.slice(-CHANGES).reverse().map(change));
  fill($("rate"), rateChart(worker, rates, time));
  fill($("phases"), phaseChart(worker));
  $("details").hidden = false;
}
