// The episode browser. Whatever a model or a tool wrote enters the page as a text node.
"use strict";

const byId = (id) => document.getElementById(id);
const steps = JSON.parse(byId("data").textContent);
const signed = (x) => (x === null ? "–" : (x > 0 ? "+" : "") + Number(x.toPrecision(3)));

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function offer(select, labels, chosen) {
  select.replaceChildren(...labels.map((label, i) => new Option(label, i)));
  select.selectedIndex = chosen;
}

function turn(episode, part) {
  if (!part.tokens) {
    const title = part.new_row ? "a new context" : "environment";
    return element("div", "turn", element("small", "", title), element("pre", "", part.text));
  }
  const look = !episode.trained ? "" : part.advantage > 0 ? "up" : part.advantage < 0 ? "down" : "level";
  const title = [`turn ${part.turn}`, `reward ${signed(part.reward)}`];
  if (part.advantage !== null) title.push(`advantage ${signed(part.advantage)}`);
  title.push(episode.trained ? `${part.tokens.length} tokens trained` : "not trained");
  if (part.calls) title.push(`calls ${part.calls.join(", ")}`);
  const kind = (i) => (i < part.reasoning_tokens ? " reasoning" : "");
  const tokens = part.tokens.map((text, i) => element("span", `token ${look}${kind(i)}`, text));
  return element("div", "turn agent", element("small", "", title.join(" · ")), element("pre", "", ...tokens));
}

function showEpisode(episode, row) {
  for (const other of byId("members").rows) other.setAttribute("aria-selected", other === row);
  byId("turns").replaceChildren(...episode.parts.map((part) => turn(episode, part)));
  byId("metrics").textContent = Object.entries(episode.metrics).map((pair) => pair.join(": ")).join("\n");
}

function member(episode, index) {
  const turns = episode.parts.filter((part) => part.tokens);
  const cells = [
    index + 1,
    episode.end === "env_error" && !episode.success ? "left out" : episode.success === null ? "–" : episode.success ? "success" : "failure",
    signed(episode.return),
    signed(turns.length ? turns[0].advantage : null),
    turns.length,
    episode.failed_gate ?? "–",
    episode.end.replace("_", " "),
  ];
  const row = element("tr", "", ...cells.map((cell) => element("td", "", cell)));
  row.tabIndex = 0;
  row.onclick = row.onfocus = () => showEpisode(episode, row);
  return row;
}

function showGroup() {
  const { episodes } = steps[byId("step").value].groups[byId("group").value];
  const titles = ["", "Verifier", "Return", "Advantage", "Turns", "Failed gate", "Ending"];
  const rows = episodes.map(member);
  byId("members").replaceChildren(element("tr", "", ...titles.map((x) => element("th", "", x))), ...rows);
  showEpisode(episodes[0], rows[0]);
}

function showStep() {
  const step = steps[byId("step").value];
  const label = ({ source, task, evolved, episodes }) =>
    `${source}, ${evolved ? "evolved " : ""}task ${task}` +
    (episodes[0].success === null ? "" : `: ${episodes.filter((e) => e.success).length} of ${episodes.length} pass`);
  byId("prefix").textContent = step.prefix;
  offer(byId("group"), step.groups.map(label), 0);
  showGroup();
}

offer(byId("step"), steps.map((step) => `${step.stage} ${step.step}`), steps.length - 1);
byId("step").onchange = showStep;
byId("group").onchange = showGroup;
showStep();
