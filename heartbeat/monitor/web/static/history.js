// The incidents that the daemon has stored: their list, and the panel of one.

import { ask } from "./api.js";
import { $, badge, facts, fill, flagBadge, h } from "./dom.js";
import { eventRow } from "./panel.js";
import { link, place } from "./place.js";
import { foldedStacks, stacksBox } from "./stacks.js";
import { chain } from "./waits.js";
import { clock, count, integer, spell } from "./words.js";

const AT_FIRST = 5;
const MORE = 25;

let incidents = [];
let rows = AT_FIRST;
let version = null;
let now = 0;
let open = null;

const kind = ({ state, flag }) => (flag ? flagBadge(flag) : badge(state));
const length = ({ began, ended }) => (ended == null ? `${spell(now - began)} so far` : spell(ended - began));

// A group can have a failure and a NaN or a straggler going on at once.
export const latestIncident = (group, failure) =>
  incidents.find((incident) => incident.group === group && incident.ended == null && !incident.flag === failure);

export const incidentLink = (id) => link({ incident: id, group: "", worker: "" });

function row(incident) {
  return h(
    "li",
    {},
    h(
      "a",
      { href: incidentLink(incident.id), "aria-current": incident.id === place().incident },
      h("time", { class: "quiet" }, clock(incident.began)),
      kind(incident),
      h("span", {}, length(incident)),
      h("span", {}, incident.group && h("b", {}, `${incident.group}: `), incident.summary),
    ),
  );
}

function drawList() {
  $("history").hidden = !incidents.length;
  fill($("history").querySelector("ol"), incidents.slice(0, rows).map(row));
  $("older").hidden = incidents.length <= rows;
  fill($("older"), `Show older (${integer(Math.max(0, incidents.length - rows))})`);
}

async function refresh(latest) {
  version = latest;
  refreshIncident();
  try {
    incidents = await ask("history");
    drawList();
  } catch {
    setTimeout(() => (version = null), 5000);
  }
}

export function drawHistory(summary) {
  now = summary.time;
  if (summary.history !== version) refresh(summary.history);
  drawList();
  if (open?.incident) drawStory(open.incident);
  $("actions").hidden = !summary.actions.length;
  fill($("actions").lastElementChild, summary.actions.map((event) => eventRow(event, event.group)).reverse());
}

function drawStory(incident) {
  const { group, culprits, more_culprits: more, workers, locations } = incident;
  const whose = (name) => (culprits.length > 1 ? ` (${name})` : "");
  const lines = culprits.map((name) => [name, workers.find((worker) => worker.name === name)?.location || locations[name]]);
  const chip = (worker) => h("a", { class: "chip", href: link({ group, worker, incident: "" }) }, worker, " ›");
  fill(
    $("story"),
    h("p", { class: "about" }, kind(incident), h("span", { class: "quiet" }, `verdict at ${clock(incident.time)}`)),
    h("p", { class: "reason" }, incident.summary),
    culprits.length > 0 && h("p", { class: "culprits" }, "Culprit", culprits.map(chip), more > 0 && `and ${count(more, "other")}`),
    h(
      "dl",
      { class: "facts" },
      facts([
        ["Start", clock(incident.began)],
        ["End", incident.ended == null ? "not yet" : clock(incident.ended)],
        ["Length", length(incident)],
        ["Host", [...new Set(workers.map((worker) => worker.host))].slice(0, 4).join(", ")],
        ...lines.map(([name, line]) => [`Line${whose(name)}`, typeof line === "string" && line && h("code", {}, line)]),
        ...workers.slice(0, 4).flatMap(({ name, causes }) => causes.map((cause) => [`Cause${whose(name)}`, cause.sentence, "wide"])),
      ]),
    ),
    chain(group, incident.waits),
    incident.waits.length > 0 && incident.cut_at > 0 && h("p", { class: "quiet" }, `Drawn from the ${incident.cut_at} ranks that were saved.`),
  );
}

export function openIncident(id) {
  open = id ? { id } : null;
  if (!open) return;
  fill($("incident-name"), "Incident");
  fill($("story"), h("p", { class: "quiet" }, "Loading…"));
  $("evidence").hidden = true;
  refreshIncident();
}

async function refreshIncident() {
  const asked = open;
  if (!asked) return;
  const answer = await ask("incident", { id: asked.id }).catch((error) => error);
  if (asked !== open) return;
  if (answer instanceof Error) {
    const why = answer.status === 404 ? "This daemon has no such incident: it is not saved yet, or no longer kept." : `No answer: ${answer.message}`;
    return asked.incident || fill($("story"), h("p", {}, why));
  }
  if (asked.incident?.has_stacks !== answer.has_stacks) {
    const offer = () => stacksBox().offer("Show saved stacks", "saved-stacks", () => ({ id: asked.id }), foldedStacks);
    $("saved-stacks").replaceChildren(answer.has_stacks ? offer() : h("p", { class: "quiet" }, "None were saved."));
  }
  asked.incident = answer;
  fill($("incident-name"), "Incident", h("small", { class: "quiet" }, ` in ${answer.group || "the fleet"}`));
  fill($("incident-events"), answer.events.map((event) => eventRow(event, event.worker)).reverse());
  drawStory(answer);
  $("evidence").hidden = false;
}

$("older").addEventListener("click", () => {
  const next = rows;
  rows += MORE;
  drawList();
  $("history").querySelectorAll("a")[next].focus();
});
