// Brings an explanation's text, tables and head map to the contrast that is chosen in its token view.
// With `isFirst`, only the map's picture is drawn, so that it is drawn alike before a choice and after.
(function (root, view, mix, name, isFirst) {
  const { followers, heads, headScores, tokenScores, firstName } = view.contrasts;
  const own = root.closest(".rr-item");
  const items = [...own.parentElement.querySelectorAll(":scope > .rr-item")];
  const part = role => items[items.indexOf(own) + followers[role]];
  const renamed = words => words.replace(firstName, () => name);
  const mixed = byClass => byClass[0].map((row, i) => row.map((_, j) => mix.reduce((sum, weight, c) => sum + weight * byClass[c][i][j], 0)));
  const [byHead, [overLayers, ...byLayer]] = [headScores, tokenScores].map(mixed);
  const total = (scores, letter) => letter.parts.reduce((sum, token) => sum + scores[token], 0);
  const ranked = (all, score) => [...all].sort((first, second) => score(second) - score(first));

  function rewrite(item, change = renamed) {
    const paragraph = item.querySelector("p");
    paragraph.textContent = change((paragraph.dataset.first ??= paragraph.textContent.trim()));
  }

  // A row may leave its last cells as they are.
  function fill(item, rows) {
    const number = value => (value && Math.abs(value) < 5e-4 ? value.toExponential(1) : value.toFixed(3));
    item?.querySelectorAll("tbody tr").forEach((shown, place) =>
      rows[place].forEach((value, column) => (shown.cells[column].textContent = value.toFixed ? number(value) : value)),
    );
    if (item) rewrite(item);
  }

  const map = part("head_map"); // a notebook draws it in an output of its own
  const values = byHead[0].map((_, head) => byHead.map(ofLayer => ofLayer[head]));
  const high = Math.max(...values.flat().map(Math.abs)) || 1;
  const title = renamed(view.contrasts.map.title);
  if (map) window.RelrecallPictures?.heatMap(map, { ...view.contrasts.map, title, values, low: -high, high });
  if (isFirst) return;

  const contrast = byHead.flat().reduce((sum, score) => sum + score);
  rewrite(part("contrast"), words => renamed(words).replace(/\S+$/, contrast.toFixed(2) + "."));
  fill(
    part("tokens"),
    ranked(view.full, letter => Math.abs(total(overLayers, letter))).map(letter => [
      `${letter.parts[0]}`,
      letter.text,
      letter.marks.match(/rr-(\w+)/)[1],
      ...[overLayers, ...view.values.slice(1).map(([summed]) => summed)].map(scores => total(scores, letter)),
    ]),
  );
  fill(
    part("heads"),
    ranked(heads, ([layer, head]) => Math.abs(byHead[layer][head])).map(([layer, head, ...attention]) => [
      `${layer}`,
      `${head}`,
      byHead[layer][head],
      ...attention,
    ]),
  );
  fill(
    part("layers"),
    byLayer.map((scores, layer) => {
      const [best] = ranked(view.full, letter => total(scores, letter));
      return [`${layer}`, best.text, total(scores, best)];
    }),
  );

  const stale = map ? "The files of whole tables" : "The head map and the tables after it";
  const warning = root.querySelector(".rr-warning");
  warning.textContent = `${stale} are still of ${firstName}. In Python, .contrasting(relation, rival) gives any other.`;
  warning.hidden = name === firstName;
  map?.querySelector(".rr-figure").dispatchEvent(new CustomEvent("rr-values", { detail: { title, values, high } }));
})
