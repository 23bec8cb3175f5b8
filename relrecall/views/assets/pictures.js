// Puts what a reader has chosen in a view behind that view's SVG link. Sizes are in points.
(function ({ size, cell, line, width: WIDTH, red, neutral, blue }) {
  const MARGIN = 3.6;
  const channels = hex => [1, 3, 5].map(place => parseInt(hex.slice(place, place + 2), 16));
  const short = number => +number.toFixed(3);

  function colour(share) {
    const [pale, full] = [neutral, share < 0 ? red : blue].map(channels);
    return `rgb(${pale.map((channel, place) => Math.round(channel + (full[place] - channel) * Math.min(1, Math.abs(share))))})`;
  }

  function wrapped(words) {
    return words.match(new RegExp(`\\S.{0,${Math.floor(WIDTH / cell) - 1}}(?= |$)|\\S{1,${Math.floor(WIDTH / cell)}}`, "gu")) ?? [];
  }

  // It is the picture that `export` draws, with other colours and headings. pictures/tokens.py names its parts.
  function tokens(link, { title, panels, isFolded }) {
    link.dataset.folded ??= link.href;
    const address = isFolded ? link.dataset.folded : link.dataset.unfolded;
    const bytes = Uint8Array.from(atob(address.split(",")[1]), letter => letter.charCodeAt(0));
    const picture = new DOMParser().parseFromString(new TextDecoder().decode(bytes), "image/svg+xml");

    function write(name, words) {
      const [lines, places] = [wrapped(words), picture.querySelectorAll(`[id^="${name}-"] text`)];
      places.forEach((place, row) => (place.textContent = lines.slice(row, row + 1 < places.length ? row + 1 : undefined).join(" ")));
    }

    write("title", title);
    panels.forEach(({ heading, scale, values, limit }, panel) => {
      write(`heading-${panel}`, heading);
      write(`scale-${panel}`, scale);
      values.forEach((value, place) => {
        picture.querySelector(`#box-${panel}-${place} path`).style.fill = colour(value / limit);
        const word = picture.querySelector(`#word-${panel}-${place} text`);
        if (word) word.style.fill = Math.abs(value / limit) > 0.65 ? "white" : "black";
      });
    });
    return new XMLSerializer().serializeToString(picture);
  }

  // Without `names` for both axes, rows and columns are numbered.
  function heatMap({ title, values, names, x_title: xTitle, y_title: yTitle, unit, low, high }) {
    const parts = [];
    const box = (x, y, width, height, value) =>
      parts.push(`<path d="M${[x, y].map(short)}h${short(width)}v${short(height)}h${short(-width)}z" fill="${colour(value / high)}"/>`);
    const write = (words, x, y, anchor = "middle", turn = 0) =>
      parts.push(
        `<text transform="translate(${[x, y].map(short)}) rotate(${turn})" dy="0.33em" text-anchor="${anchor}">` +
          `${`${words}`.replace(/[&<>]/g, letter => `&#${letter.charCodeAt(0)};`)}</text>`,
      );

    const [nRows, nColumns] = [values.length, values[0].length];
    const cells = words => words.replace(/[\u2e80-\uffff]/g, "xx").length;
    const labels = cell * (names ? Math.max(...names.map(cells)) : 3) + 3;
    const [across, down] = names ? [line, line] : [165 / nColumns, Math.max(60 / nRows, Math.min(6, 115 / nRows))];
    const [left, width, height] = [MARGIN + line + labels, across * nColumns, down * nRows];
    const [whole, heading] = [Math.max(WIDTH, left + width + 8), wrapped(title)];
    const top = MARGIN + line * (Math.max(2, heading.length) + 0.5); // so that most titles leave the map in one place
    const isLabelled = (place, pitch) => names || place % [1, 2, 5, 10, 20, 50].find(step => step * pitch >= 12) === 0;
    heading.forEach((words, row) => write(words, MARGIN, MARGIN + line * (row + 0.5), "start"));
    values.forEach((own, row) => {
      own.forEach((value, column) => box(left + across * column, top + down * row, across, down, value));
      if (isLabelled(row, down)) write(names?.[row] ?? row, left - 3, top + down * (row + 0.5), "end");
    });
    values[0].forEach((_, column) => {
      const x = left + across * (column + 0.5);
      if (names) write(names[column], x, top + height + 3, "end", -90);
      else if (isLabelled(column, across)) write(column, x, top + height + 0.7 * line);
    });
    write(yTitle, MARGIN + line / 2, top + Math.max(height, cell * yTitle.length) / 2, "middle", -90);
    const below = top + height + (names ? labels : line) + line;
    write(xTitle, left + width / 2, below);
    const [barLeft, barTop] = [whole / 2 - 40, below + line];
    for (let step = 0; step <= 40; step++) box(barLeft + 2 * step, barTop, 2.2, 6, low + ((high - low) * step) / 40);
    write(+low.toPrecision(3), barLeft - 3, barTop + 3, "end");
    write(+high.toPrecision(3), barLeft + 85, barTop + 3, "start");
    write(unit, whole / 2, barTop + 6 + 0.7 * line);
    const [wide, tall] = [whole, barTop + 6 + 1.2 * line + MARGIN].map(short);
    return [
      `<?xml version="1.0" encoding="utf-8"?>`,
      `<svg xmlns="http://www.w3.org/2000/svg" width="${wide}pt" height="${tall}pt" viewBox="0 0 ${wide} ${tall}"`,
      ` xml:space="preserve" shape-rendering="crispEdges" font-family="DejaVu Sans, sans-serif" font-size="${size}">`,
      `<rect width="100%" height="100%" fill="white"/>`,
      ...parts,
      "</svg>",
    ].join("\n");
  }

  function offer(item, name, draw) {
    const link = item.querySelector("a.rr-download");
    if (!link) return;
    const svg = draw(link);
    URL.revokeObjectURL(link.href);
    link.href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
    link.download = `${link.dataset.prefix}${name.toLowerCase().match(/[\p{L}\p{N}]+/gu).join("_").slice(0, 100)}.svg`;
  }

  window.RelrecallPictures = {
    tokens: (item, name, view) => offer(item, name, link => tokens(link, view)),
    heatMap: (item, map) => offer(item, map.title, () => heatMap(map)),
  };
})
