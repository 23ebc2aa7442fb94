// The incidents that the daemon has stored: their list, and the panel of one.

import { ask, trouble } from "./api.js";
import { $, badge, facts, fill, flagBadge, h } from "./dom.js";
import { eventRow } from "./panel.js";
import { link, place } from "./place.js";
import { searchIn } from "./search.js";
import { foldedStacks, stacksBox } from "./stacks.js";
import { chain } from "./waits.js";
import { clock, count, integer, spell } from "./words.js";

const AT_FIRST = 5;
const MORE = 25;

let incidents = [];
let fleet = null;
let rows = AT_FIRST;
let version = null;
let now = 0;
let outOfSight = new Map();
let open = null;

const kind = ({ state, flag }) => (flag ? flagBadge(flag) : badge(state));

// When it was last seen to go on, if it may have ended unseen since. An agent that does not answer is seen not to.
function lastSeen({ group, state, time, ended, last_seen: stored }) {
  if (ended != null) return stored;
  return outOfSight.has(group) && state !== "unreachable" ? Math.max(time, outOfSight.get(group)) : null;
}

// An earlier release counted the lulls between spells too, and did not note whether it saw the end.
function length(incident) {
  const { began, ended, lull_seconds: lull, spells, has_beginning: hasBeginning } = incident;
  const seen = lastSeen(incident);
  if (!hasBeginning && (ended ?? seen) != null) return "unknown";
  const time = spell((seen ?? ended ?? now) - began - lull) + (spells > 1 ? ` in ${spells} spells` : "");
  if (seen != null) return `at least ${time}`;
  if (ended == null) return `${time} so far`;
  return spells ? time : `at most ${time}`;
}

function end(incident) {
  const { ended, spells, has_beginning: hasBeginning } = incident;
  const seen = lastSeen(incident);
  if (seen != null) return `not seen; it still went on at ${clock(seen)}`;
  if (ended == null) return "not yet";
  if (!hasBeginning) return "not recorded";
  return spells ? clock(ended) : `by ${clock(ended)}`;
}

// A group can have a failure and a NaN or a straggler going on at once.
export const latestIncident = (group, failure) =>
  incidents.find((incident) => incident.group === group && incident.ended == null && !incident.flag === failure);

export const incidentLink = (id) => link({ incident: id, group: "", worker: "" });

function row(incident) {
  return h(
    "li",
    { "data-key": incident.id },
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
  const about = ({ group, culprits, hosts, state, flag, summary }) => ({ group, hosts, workers: culprits, text: `${flag ?? state} ${summary}` });
  const found = searchIn(place().q, incidents, fleet, about);
  const none = !found.length && h("li", { class: "empty" }, "No incident matches.");
  $("history").hidden = !incidents.length;
  fill($("history").querySelector("ol"), found.slice(0, rows).map(row), none);
  $("older").hidden = found.length <= rows;
  fill($("older"), `Show older (${integer(Math.max(0, found.length - rows))})`);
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

export function drawHistory(summary, latestFleet) {
  [now, fleet, outOfSight] = [summary.time, latestFleet, new Map(summary.out_of_sight)];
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
        ["Start", incident.has_beginning ? clock(incident.began) : "not recorded"],
        ["End", end(incident)],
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
    const why = answer.status === 404 ? "This daemon has no such incident: it is not saved yet, or no longer kept." : `It cannot be shown: ${trouble(answer)}.`;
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
