// The list of pairs: search, sorting and selection.
const pairs = JSON.parse(document.getElementById("data").textContent);
const [search, order, list, view] = ["search", "order", "list", "pair"].map((id) => document.getElementById(id));

const forkConfidence = (pair) => pair.confidences[pair.fork - pair.start];
const branchCharacters = (pair) => pair.chosen.text.length + pair.rejected.text.length;
const branchSize = (pair) => (pair.chosen.size ? pair.chosen.size + pair.rejected.size : branchCharacters(pair));
const ifBuilt = (key) => (pair) => (pair.tokens ? key(pair) : Number.MAX_VALUE);
const orders = {
  ...(pairs.some((pair) => pair.tokens) && {
    "Widest reward gap": ifBuilt((pair) => pair.candidates[pair.worst][2] - pair.candidates[pair.best][2]),
    "Least confident fork": ifBuilt(forkConfidence),
    "Earliest fork": ifBuilt((pair) => pair.fork / pair.size),
    "Latest fork": ifBuilt((pair) => -pair.fork / pair.size),
  }),
  "File order": (pair) => pair.pair,
  "Longest branches": (pair) => -branchSize(pair),
  "Shortest branches": branchSize,
};
let shown = [];
let selected = null;
let picked = null; // by the reader, so that it outlasts sorting and searching

function entry(pair) {
  const token = (side, index) => html("code", { class: side }, visible(pair.candidates[index][0]));
  const tokens = pair.tokens ? [" · ", token("chosen", pair.best), " over ", token("rejected", pair.worst)] : [" · ", pair.tree ? count(pair.branches, "response") : pair.chosen.text.slice(0, 60)];
  const node = html("div", { class: "entry", role: "option", id: `pair-${pair.pair}` },
    html("div", {}, pair.question.slice(0, 120)),
    html("div", { class: "note" }, `#${pair.pair}`, ...tokens));
  node.addEventListener("click", () => select((picked = pair)));
  return node;
}

function whyNone() {
  const number = Number(/^#(\d+)$/.exec(search.value.trim())?.[1]), total = Number(document.getElementById("data").dataset.total);
  if (number > total) return `There ${total === 1 ? "is" : "are"} only ${count(total, "pair")}.`;
  const sample = `this page's sample of ${count(pairs.length, "pair")}`;
  if (number) return `Pair ${number} is not in ${sample}. It is in the pairs file.`;
  return pairs.length < total ? `Nothing matches in ${sample}.` : "No pair matches.";
}

function select(pair) {
  selected?.entry.removeAttribute("aria-selected");
  selected = pair;
  if (!pair) return view.replaceChildren(note(whyNone()));
  pair.entry.setAttribute("aria-selected", "true");
  list.setAttribute("aria-activedescendant", pair.entry.id);
  drawPair(view, pair);
  const { offsetTop, offsetHeight } = pair.entry;
  list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, offsetTop + offsetHeight - list.clientHeight));
}

function matches(pair, query) {
  if (/^#\d+$/.test(query)) return query === `#${pair.pair}`;
  pair.searched ??= [pair.question, pair.tokens?.join(""), pair.chosen.text, pair.rejected.text, ...(pair.tree ?? []).map(([, text]) => text)].join("\n").toLowerCase();
  return pair.searched.includes(query) || query === pair.problem?.toLowerCase();
}

function refresh() {
  const query = search.value.trim().toLowerCase(), key = orders[order.value];
  shown = pairs.filter((pair) => !query || matches(pair, query)).sort((a, b) => key(a) - key(b));
  list.replaceChildren(...shown.map((pair) => (pair.entry ??= entry(pair))));
  document.getElementById("count").textContent = count(shown.length, "row");
  select(shown.includes(picked) ? picked : shown[0]);
}

list.addEventListener("keydown", (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!move) return;
  event.preventDefault();
  select((picked = shown[shown.indexOf(selected) + move] ?? selected));
});
order.append(...Object.keys(orders).map((name) => new Option(name)));
search.addEventListener("input", () => {
  if (!search.value && shown.length < pairs.length) picked = selected ?? picked; // keep what the search found
  refresh();
});
order.addEventListener("change", refresh);
new ResizeObserver(() => drawWires(view)).observe(view);
refresh();
