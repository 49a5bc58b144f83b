// The report's explorer. Replies and names enter the page through `make` alone, and so only as text.
const $ = (id) => document.getElementById(id);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child !== null && child !== false && child !== ""));
  return element;
}

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function rowsOf(columns) {
  const entries = Object.entries(columns);
  return entries[0][1].codes.map((_, row) => {
    const values = {};
    for (const [name, column] of entries) values[name] = column.values[column.codes[row]] ?? null;
    return values;
  });
}

const data = await unpack($("data").textContent);
const counts = rowsOf(data.counts), replies = rowsOf(data.replies), filters = $("filters").elements;
const OUTCOMES = { right: "right", wrong: "wrong", prior: "followed the prior", unreadable: "unreadable" };
const PAGE = 12, MOST_LABELS = 40;
let cell = null, shown = PAGE; // `cell` is the square of the matrix that was chosen, if any

const distinct = (rows, name) => [...new Set(rows.map((row) => row[name]))].filter((value) => value !== null);
const inOrder = (values) => values.sort((a, b) => String(a).localeCompare(String(b), "en", { numeric: true }));
const number = (count) => count.toLocaleString("en");
const shotCount = (shots) => `${shots} ${shots === 1 ? "shot" : "shots"}`;
const inContext = (reply) => reply.shots > 0 && reply.context >= 0 && `, context ${reply.context}`;

function passes(row, names) {
  return names.every((name) => {
    const wanted = filters[name].value;
    return !wanted || String(row[name]) === wanted || (name === "outcome" && wanted === "wrong" && row.outcome === "prior");
  });
}

function offer(name, values, any, title = String) {
  const before = filters[name].value, options = values.map((value) => new Option(title(value), value));
  filters[name].replaceChildren(...(any ? [new Option("any", "")] : []), ...options);
  if (values.map(String).includes(before)) filters[name].value = before;
}

function picture(digest, alt) {
  const content = data.pictures[digest];
  return content ? make("img", { src: `data:image/webp;base64,${content}`, alt }) : make("span", { className: "quiet" }, digest ? "[picture left out]" : alt);
}

function labels(reply) {
  return make("span", {}, "Label: ", make("b", {}, reply.label), reply.prior_label !== null && `; prior label: ${reply.prior_label}`);
}

function choice(reply) {
  const how = reply.read_from === "probabilities" ? ", its likeliest label" : "";
  return make("span", { className: reply.outcome }, reply.choice === null ? "unreadable" : `${reply.choice}${how}: ${OUTCOMES[reply.outcome]}`);
}

function drawMatrix(rows) {
  const part = counts.filter((row) => passes(row, ["series", "part"]));
  const truths = inOrder(distinct(part, "label"));
  if (truths.length > MOST_LABELS) return $("matrix").replaceChildren(make("caption", {}, `${number(truths.length)} labels are too many for a matrix.`));
  const columns = [...truths, ...inOrder(distinct(part, "column").filter((name) => !truths.includes(name))).reverse()];
  const lines = truths.map((label) => {
    const sums = new Map(columns.map((column) => [column, 0]));
    for (const row of rows) if (row.label === label) sums.set(row.column, sums.get(row.column) + row.count);
    const total = [...sums.values()].reduce((a, b) => a + b, 0) || 1;
    return make("tr", {}, make("th", {}, label), [...sums].map(([column, sum]) => {
      const pressed = cell?.label === label && cell?.column === column;
      const onclick = () => { cell = pressed ? null : { label, column }; shown = PAGE; draw(); };
      const button = make("button", { onclick, ariaPressed: pressed, ariaLabel: `${label} answered as ${column}: ${sum}` }, number(sum));
      return make("td", { style: `background: rgb(${column === label ? "0 158 115" : "213 94 0"} / ${(0.6 * sum) / total})` }, button);
    }));
  });
  const head = make("thead", {}, make("tr", {}, make("th", {}), columns.map((column) => make("th", {}, column))));
  $("matrix").replaceChildren(make("caption", {}, "Rows are true labels; columns are answers."), head, make("tbody", {}, lines));
}

const words = (part) => (part.turn ? `\n[${part.turn}]\n` : part);

function drawChosen(reply) {
  const cards = [];
  let instruction = "";
  for (const part of JSON.parse(reply.before)) {
    if (part.picture) cards.push(make("div", { className: "card" }, picture(part.picture, "a demonstration")));
    else if (cards.length) cards.at(-1).append(make("span", { className: "said" }, words(part).trim()));
    else instruction += words(part);
  }
  const facts = [`the paper's score: ${reply.correct ? "right" : "wrong"}`];
  if (reply.p_label !== null) facts.push(`probability of the label: ${Math.round(100 * reply.p_label)}%`);
  if (reply.status === "truncated") facts.push("cut off at the token limit");
  $("chosen").replaceChildren(make("div", {},
    make("h3", {}, shotCount(reply.shots), inContext(reply)),
    reply.thought ? make("p", { className: "said quiet" }, reply.thought) : null,
    make("span", { className: "reply" }, reply.reply),
    reply.follow_up ? make("span", { className: "reply" }, `Asked again: ${reply.follow_up}`) : null,
    make("p", {}, choice(reply), make("span", { className: "quiet" }, ` (${facts.join("; ")})`)),
    (cards.length > 0 || instruction !== "") && make("h3", {}, "What came before the question"),
    make("p", { className: "said" }, instruction.trim()),
    make("div", { className: "cards" }, cards)));
}

function openDetail(reply) {
  const same = replies.filter((row) => row.series === reply.series && row.part === reply.part && row.id === reply.id);
  const question = JSON.parse(reply.query).filter((part) => !part.picture).join("").trim();
  $("query").replaceChildren(picture(reply.picture, reply.id), make("div", {},
    make("h3", {}, reply.id), make("p", { className: "quiet" }, reply.series),
    make("p", {}, labels(reply), reply.subset !== null && ` (${reply.subset})`), make("p", { className: "said" }, question)));
  $("across").replaceChildren(...inOrder(distinct(same, "shots")).map((shots) => make("tr", {},
    make("th", {}, shotCount(shots)),
    make("td", {}, same.filter((row) => row.shots === shots).map((row) => make("button",
      { className: row.outcome, ariaPressed: row === reply, title: OUTCOMES[row.outcome], onclick: () => openDetail(row) },
      row.outcome === "right" ? "✓ " : "✗ ", row.choice ?? "unreadable"))))));
  drawChosen(reply);
  if (!$("detail").open) $("detail").showModal();
}

function card(reply) {
  return make("button", { className: `card ${reply.subset ?? ""}`, onclick: () => openDetail(reply) },
    picture(reply.picture, reply.id), labels(reply), make("span", { className: "reply" }, reply.reply.trim()), choice(reply),
    make("span", { className: "quiet" }, shotCount(reply.shots), inContext(reply)));
}

function draw() {
  offer("series", distinct(counts, "series"));
  const parts = distinct(counts.filter((row) => passes(row, ["series"])), "part");
  offer("part", parts.sort((a, b) => b.endsWith("(complex)") - a.endsWith("(complex)")));
  const part = counts.filter((row) => passes(row, ["series", "part"]));
  offer("shots", inOrder(distinct(part, "shots")), true);
  offer("subset", distinct(part, "subset"), true);
  offer("outcome", Object.keys(OUTCOMES), true, (outcome) => OUTCOMES[outcome]);

  const names = ["series", "part", "shots", "subset", "outcome"];
  const inCell = (row) => !cell || (row.label === cell.label && row.column === cell.column);
  const counted = part.filter((row) => passes(row, names));
  const total = counted.filter(inCell).reduce((sum, row) => sum + row.count, 0);
  const found = replies.filter((row) => passes(row, names) && inCell(row));
  found.sort((a, b) => Math.max(a.context, 0) - Math.max(b.context, 0) || a.picture.localeCompare(b.picture) || a.id.localeCompare(b.id) || a.shots - b.shots);
  drawMatrix(counted);
  $("count").textContent = `${number(total)} ${total === 1 ? "reply" : "replies"}` + (found.length < total ? `, of which this page holds ${number(found.length)}` : "");
  $("cards").replaceChildren(...found.slice(0, shown).map(card));
  $("more").hidden = found.length <= shown;
}

$("filters").onchange = () => { cell = null; shown = PAGE; draw(); };
$("more").onclick = () => { shown += 2 * PAGE; draw(); };
draw();
