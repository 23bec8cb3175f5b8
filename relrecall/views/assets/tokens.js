(function (id, view, follow) {
  const root = document.getElementById(id);
  const [layer, chosen, rival] = root.querySelectorAll("select");
  const scaffold = root.querySelector("input");
  let drawn = 0;
  let choices = [0, false, view.contrasts?.firstName];

  // Each class's weight: the chosen one less a rival, or less the others in proportion to their probabilities.
  function mix() {
    const { logits } = view.contrasts;
    const isRival = logits.map((_, place) => (rival.value === "" ? place !== +chosen.value : place === +rival.value));
    const highest = Math.max(...logits.filter((_, place) => isRival[place]));
    const weights = logits.map((logit, place) => (isRival[place] ? Math.exp(logit - highest) : 0));
    const total = weights.reduce((sum, weight) => sum + weight);
    return weights.map((weight, place) => (place === +chosen.value) - weight / total);
  }

  function contrast() {
    const [byClass, weights] = [view.contrasts.tokenScores.map(byLayer => byLayer[layer.selectedIndex]), mix()];
    return byClass[0].map((_, token) => byClass.reduce((sum, scores, place) => sum + weights[place] * scores[token], 0));
  }

  // Also returns what a picture of it needs.
  function draw() {
    const shown = scaffold.checked ? view.full : view.folded;
    const panels = [...root.querySelectorAll(".rr-panels > div")].map((panel, method) => {
      const byToken = view.contrasts && method === 0 ? contrast() : view.values[method][layer.selectedIndex];
      const values = shown.map(token => +token.parts.reduce((sum, part) => sum + byToken[part], 0).toPrecision(4));
      // The first token soaks up attention, and a fold adds up many: either would leave the rest blank.
      const scaled = values.filter((_, place) => place > 0 && !shown[place].fold);
      const limit = view.limit ?? Math.max(1e-12, ...scaled.map(Math.abs));
      const scale = (panel.querySelector("small").textContent = "full colour at " + +limit.toPrecision(2));
      const holder = document.createElement("div");
      holder.id = id + "-" + drawn++;
      panel.lastElementChild.replaceWith(holder);
      new MutationObserver(() => {
        holder.querySelectorAll(".colored-tokens > span > span").forEach((span, place) => {
          span.className = shown[place].marks;
          if (shown[place].label) span.dataset.label = shown[place].label;
        });
      }).observe(holder, { childList: true });
      CircuitsVis.render(holder.id, CircuitsVis.ColoredTokens, {
        tokens: shown.map(token => token.markup),
        values,
        minValue: -limit,
        maxValue: limit,
        positiveColor: "#2166ac",
        negativeColor: "#b2182b",
      });
      const signs = Math.min(...values) < 0 ? "; blue for, red against" : "";
      return { heading: `${panel.querySelector("b").textContent}, ${layer.value}`, scale: scale + signs, values, limit };
    });
    return { panels, isFolded: !scaffold.checked };
  }

  function update() {
    if (chosen && chosen.value === rival.value) rival.value = "";
    const { names, firstName } = view.contrasts ?? {};
    const name = names && `${names[chosen.value]} against ${names[rival.value] ?? "the others"}`;
    const before = choices;
    choices = [layer.selectedIndex, scaffold.checked, name];
    if (choices.every((choice, place) => choice === before[place])) return;
    const title = names ? view.title.replace(firstName, () => name) : view.title;
    const picture = { title, ...draw() };
    const fileName = `${title || root.querySelector("b").textContent} ${layer.value}`;
    window.RelrecallPictures?.tokens(root.closest(".rr-item"), fileName, picture);
    if (name !== before[2]) follow(root, view, mix(), name);
  }

  root.addEventListener("change", update);
  // After Back, a browser puts the controls as they were, later than this script runs, and fires no change.
  addEventListener("pageshow", () => setTimeout(update));
  if (follow) addEventListener("DOMContentLoaded", () => follow(root, view, mix(), view.contrasts.firstName, true));
  draw();
})
