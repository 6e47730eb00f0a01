// Draws one pair. Model text only ever enters the page as a text node.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (text) => html("span", { class: "note" }, text);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => (share < 0.0001 ? "<0.01%" : `${Number((100 * share).toPrecision(2))}%`);
const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "␣") || "∅";
const stage = (number, title, ...rest) => html("div", { class: "stage" }, html("b", {}, number), html("h3", {}, title), ...rest);

// A token in a box, with its white space outside the box, or made visible if it has nothing else.
function boxed(attributes, token) {
  const word = token.trim(), at = token.indexOf(word);
  if (!word) return [html("span", attributes, visible(token)), token.replace(/[^\n]/g, "")];
  return [token.slice(0, at), html("span", attributes, word), token.slice(at + word.length)];
}

function trace(pair) {
  const point = (confidence, index) => `${index + 0.5} ${1 - confidence}`;
  const fork = pair.fork - pair.start;
  return svg(
    "svg",
    { class: "trace", viewBox: `0 0 ${pair.tokens.length} 1`, preserveAspectRatio: "none" },
    svg("title", {}, "Confidence along the response, from 1 at the top to 0. The dashed line is τ, and the dot is the fork."),
    svg("path", { d: `M${pair.confidences.map(point).join("L")}` }),
    svg("path", { class: "tau", d: `M0 ${1 - pair.threshold}H${pair.tokens.length}` }),
    svg("path", { class: "lowest", d: `M${point(pair.confidences[fork], fork)}h0.001` }),
  );
}

function response(pair) {
  const box = html("div", { class: "response text" });
  if (pair.start) box.append(note(`${count(pair.start, "earlier token")} not shown`));
  pair.tokens.forEach((token, index) => {
    const at = pair.start + index, confidence = pair.confidences[index];
    if (at in pair.stepAt) box.append(html("span", { class: "step", title: `reasoning step ${pair.stepAt[at]} of ${pair.steps} starts` }));
    const attributes = {
      class: `token ${at === pair.fork ? "fork" : at > pair.fork ? "after" : ""}`,
      style: `--unsure:${(1 - confidence) ** 2}`,
      title: `${visible(token)}  confidence ${confidence}`,
    };
    box.append(...(at === pair.fork ? boxed(attributes, token) : [html("span", attributes, token)]));
  });
  const later = pair.size - pair.start - pair.tokens.length;
  if (later) box.append(note(`${count(later, "later token")} not shown`));
  return box;
}

function candidates(pair) {
  const rewards = pair.candidates.map(([, , reward]) => reward);
  const low = Math.min(...rewards), high = Math.max(...rewards);
  // Rewards between 0 and 1 are drawn as they are; others have no natural scale.
  const scaled = (reward) => (low >= 0 && high <= 1 ? reward : (reward - low) / (high - low || 1));
  // Rewards that differ must read differently.
  const apart = (digits) => new Set(rewards.map((reward) => Number(reward.toPrecision(digits)))).size === new Set(rewards).size;
  const digits = [2, 3, 4, 5, 6].find(apart) ?? 7;
  const written = (reward) => (reward && Math.abs(reward) < 1e-3 ? reward.toExponential(digits - 1) : String(Number(reward.toPrecision(digits))));
  const measure = (label, text, share) =>
    html("div", { class: "measure" }, html("span", {}, label), html("span", {}, text),
      html("span", { class: "track" }, html("span", { class: "bar", style: `width:${100 * share}%` })));
  const cards = pair.candidates.map(([token, probability, reward], index) =>
    html("div", { class: `candidate ${index === pair.best ? "chosen" : index === pair.worst ? "rejected" : ""}` },
      html("code", { title: token }, visible(token)),
      measure("prob.", percent(probability), probability),
      measure("reward", written(reward).replaceAll("-", "−"), scaled(reward))));
  return html("div", { class: "candidates" }, ...cards);
}

function branch(pair, side) {
  const { text, size } = pair[side];
  let parts = [text];
  if (pair.tokens) {
    const fork = pair.fork - pair.start, from = Math.max(0, fork - 8);
    const shared = (from ? "…" : "") + pair.tokens.slice(from, fork).join("").replace(/\n+/g, "↵");
    const [token] = pair.candidates[side === "chosen" ? pair.best : pair.worst];
    // The text of a first token that is part of a character, or a stop token, may not start the branch's text.
    if (!text || (token && text.startsWith(token))) parts = [...boxed({ class: "first" }, token), text.slice(token.length)];
    parts.unshift(html("span", { class: "shared" }, shared));
  }
  return html("div", { class: `branch ${side}` },
    html("div", { class: "heading" }, html("h3", {}, side === "chosen" ? "↑ Chosen" : "↓ Rejected"), note(size ? count(size, "token") : "")),
    html("div", { class: "text" }, ...parts));
}

function tree(pair) {
  const boxes = pair.tree.map(([chosen, text]) =>
    html("div", { class: `branch ${chosen ? "chosen" : "rejected"}` },
      html("div", { class: "heading" }, html("h3", {}, chosen ? "↑ Chosen" : "↓ Rejected")), html("div", { class: "text" }, text)));
  const more = pair.branches - boxes.length;
  return html("div", { class: `branches${boxes.length === 1 ? " one" : ""}` }, ...boxes, ...(more ? [note(`${more} more not shown`)] : []));
}

// Each try hangs under the earlier one that it has most text in common with. That text is dimmed.
function searchTree(pair) {
  const common = (one, other) => [...one].findIndex((letter, at) => letter !== other[at]);
  const root = html("ul", { class: "tries" }), nodes = [];
  pair.tried.forEach((text, index) => {
    const shared = pair.tried.slice(0, index).map((earlier) => Math.max(0, common(text, [...earlier])));
    const most = Math.max(0, ...shared), letters = [...text];
    const line = html("div", { class: `text ${text === pair.chosen.text ? "chosen" : ""}` }, note(`${index + 1}  `),
      html("span", { class: "shared" }, (most > 24 ? "…" : "") + letters.slice(Math.max(0, most - 24), most).join("")), letters.slice(most).join(""));
    nodes.push(html("ul", {}));
    (most ? nodes[shared.indexOf(most)] : root).append(html("li", {}, line, nodes[index]));
  });
  return [html("h3", { class: "searched" }, `How the search got there, in ${pair.tried.length} tries`), root];
}

function drawWires(root) {
  const wires = root.querySelector(".wires");
  if (!wires) return;
  const { left, top, height } = wires.getBoundingClientRect();
  const middle = (box) => box.left + box.width / 2 - left;
  wires.replaceChildren(...["chosen", "rejected"].flatMap((side) => {
    const [start, end] = [".candidate", ".branch"].map((part) => root.querySelector(`${part}.${side}`)?.getBoundingClientRect());
    if (!start || start.bottom < top - 2) return []; // candidates wrapped, and this one is not in the last row
    const [from, to] = [middle(start), middle(end)];
    return svg("path", { class: side, d: `M${from} 0C${from} ${height * 0.8} ${to} ${height * 0.2} ${to} ${height}` });
  }));
}

function drawPair(root, pair) {
  const labels = [`#${pair.pair}`, pair.split, pair.problem && `problem ${pair.problem}`, pair.tokens && `sample ${pair.sample}`];
  const branches = pair.tree ? tree(pair) : html("div", { class: "branches" }, branch(pair, "chosen"), branch(pair, "rejected"));
  root.replaceChildren(note(labels.filter(Boolean).join(" · ")), html("div", { class: "question text" }, pair.question));
  if (!pair.tokens) return root.append(branches, ...(pair.tried ? searchTree(pair) : []));

  const sampled = response(pair);
  root.append(
    stage("1", "Fork at the least confident token",
      note(`token ${(pair.fork + 1).toLocaleString("en")} of ${pair.size.toLocaleString("en")} had a chance of ${percent(pair.confidences[pair.fork - pair.start])} at the sampling temperature`),
      html("span", { class: "scale" }, html("span", { class: "step" }), html("span", {}, "under τ"), "sure", html("i", {}), "unsure")),
    html("div", { class: "sampled" }, trace(pair), sampled),
    stage("2", `Score ${pair.candidates.length} likely tokens there`, note(`the model learns to prefer the better one${pair.whole ? ", by whole responses" : ", with the few tokens that follow it"}`)),
    candidates(pair),
    svg("svg", { class: "wires", "aria-hidden": "true" }),
    branches,
  );
  sampled.scrollTop = sampled.querySelector(".fork").offsetTop - sampled.clientHeight / 2;
  drawWires(root);
}
