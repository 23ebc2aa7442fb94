// The top of the page: what is wrong, in one sentence for each job.

import { $, badge, fill, flagBadge, h, mark } from "./dom.js";
import { link } from "./place.js";
import { clock, count, integer, seconds, spell } from "./words.js";

const CARDS = 8;
const NAMES = 12;

// A line must not break at the hyphen of a name.
const unbroken = (text) => text.split(/(\S+-\S+)/).map((part, index) => (index % 2 ? h("span", {}, part) : part));

function card(kind, about, sentence, group, names = [], more = 0) {
  const links = names.map((worker) => h("a", { class: "chip", href: link({ group, worker }) }, worker, " ›"));
  return h(
    "article",
    { class: `incident card ${kind}` },
    h("p", { class: "about" }, about),
    h("p", { class: "sentence" }, unbroken(sentence)),
    links.length > 0 && h("p", { class: "culprits" }, links, more > 0 && `and ${integer(more)} more`),
  );
}

function failure(group, now) {
  const since = group.since > 0 && `verdict at ${clock(group.since)}, ${spell(now - group.since)} ago`;
  const when = [since, group.confirmed ? "confirmed" : "not confirmed"].filter(Boolean).join("; ");
  const about = [badge(group.state), h("b", {}, group.name), h("span", { class: "quiet" }, when)];
  return card("failure", about, group.summary, group.name, group.culprits, group.more_culprits);
}

function warning(group, summary) {
  const flags = [...new Set(group.flagged.flatMap((worker) => worker.flags))];
  const names = group.flagged.slice(0, NAMES).map((worker) => worker.name);
  const sentence = summary ?? `${count(group.flagged.length, "worker")} flagged`;
  const about = [flags.map(flagBadge), h("b", {}, group.name)];
  return card("warning", about, sentence, group.name, names, group.flagged.length - names.length);
}

function drawEarlier(events) {
  $("earlier").hidden = !events.length;
  const line = (event) =>
    h(
      "li",
      {},
      h("time", {}, clock(seconds(event.time))),
      event.state ? badge(event.state) : h("span", { class: "badge" }, event.kind),
      h("span", {}, event.group && h("b", {}, `${event.group}: `), event.reason),
    );
  fill($("earlier").lastElementChild, events.map(line).reverse());
}

// Returns the headline.
export function drawIncidents(summary, fleet) {
  const failing = summary.groups.filter((group) => group.confirmed || summary.states[group.state].failing);
  const known = new Map(summary.groups.map((group) => [group.name, group]));
  const flagged = [...(fleet?.groups.values() ?? [])].filter(
    (group) => group.flagged.length && !failing.includes(known.get(group.name)),
  );
  const cards = [
    ...failing.slice(0, CARDS).map((group) => failure(group, summary.time)),
    ...flagged.slice(0, CARDS).map((group) => warning(group, known.get(group.name)?.summary)),
  ].slice(0, CARDS);
  const more = summary.failing_groups + flagged.length - cards.length;
  fill(
    $("incidents"),
    summary.fleet_event && card("failure", [badge("unreachable"), h("b", {}, "Fleet event")], summary.fleet_event),
    cards,
    more > 0 && h("p", { class: "quiet" }, `And ${count(more, "more group")}, first on the map below.`),
    summary.history_problem && card("warning", [flagBadge("history")], summary.history_problem),
  );
  drawEarlier(summary.earlier);

  const incidents = summary.failing_groups || (summary.fleet_event ? 1 : 0);
  const suspects = fleet?.states.get("suspect");
  const [look, headline] = incidents
    ? ["stalled", count(incidents, "incident")]
    : flagged.length
      ? ["flag", count(flagged.length, "warning")]
      : suspects
        ? ["suspect", `${count(suspects, "worker")} not heard from`]
        : summary.size
          ? ["well", "All well"]
          : ["starting", "No workers yet"];
  const size = fleet?.size > 0 && `${count(fleet.size, "worker")} in ${count(fleet.groups.size, "group")}`;
  fill($("headline"), mark(look), h("span", {}, headline), size && h("small", { class: "quiet" }, size));
  return headline;
}
