// The daemon's rows, arranged by group and host.

import { natural } from "./words.js";

const byKey = (a, b) => (a.key < b.key ? -1 : a.key > b.key ? 1 : 0);

export function tally(names) {
  const counts = new Map();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  return counts;
}

function entry(map, name, make) {
  if (!map.has(name)) map.set(name, { name, key: natural(name), ...make() });
  return map.get(name);
}

export function arrange(answer, states) {
  const fleet = { version: answer.version, size: answer.workers.length, workers: [] };
  const groups = new Map();
  for (const [groupName, name, host, agent, state, flags, step, rate] of answer.workers) {
    const group = entry(groups, groupName, () => ({
      hosts: new Map(),
      workers: new Map(),
      flagged: [],
      urgency: 0,
    }));
    const { failing, urgency } = states[state];
    const worker = { group: groupName, name, key: natural(name), host, state, flags, step, rate, failing };
    worker.text = `${groupName} ${name} ${host} ${agent} ${state} ${flags.join(" ")}`.toLowerCase();
    entry(group.hosts, host || agent, () => ({ workers: [] })).workers.push(worker);
    group.workers.set(name, worker);
    group.urgency = Math.max(group.urgency, failing ? 100 + urgency : flags.length ? 50 : state === "finished" ? 0 : 1);
    if (flags.length) group.flagged.push(worker);
    fleet.workers.push(worker);
  }
  for (const group of groups.values()) {
    group.hosts = [...group.hosts.values()].sort(byKey);
    group.flagged.sort(byKey);
    for (const host of group.hosts) host.workers.sort(byKey);
  }
  fleet.states = tally(fleet.workers.map((worker) => worker.state));
  fleet.groups = new Map(
    [...groups.values()].sort((a, b) => b.urgency - a.urgency || byKey(a, b)).map((group) => [group.name, group]),
  );
  return fleet;
}
