// Draws what a reader has chosen in a view, and puts it behind the view's SVG and PDF links. Sizes are in points.
// `letters` has each letter's width in cells, and its outline in thousandths of the font's size.
(function (letters, { size, cell, line, red, neutral, blue, underlines }) {
  const [WIDTH, MARGIN] = [237.6, 3.6];
  const cells = words => [...words].reduce((sum, letter) => sum + (letters[letter]?.[0] ?? 1), 0);
  const channels = hex => [1, 3, 5].map(place => parseInt(hex.slice(place, place + 2), 16));
  const [BLACK, WHITE] = ["#000000", "#ffffff"].map(channels);

  function colour(share) {
    const [pale, full] = [neutral, share < 0 ? red : blue].map(channels);
    return pale.map((channel, place) => Math.round(channel + (full[place] - channel) * Math.min(1, Math.abs(share))));
  }

  function wrapped(words, most) {
    const lines = [""];
    for (const part of words.split(/(?<= )/).flatMap(word => (cells(word) > most ? [...word] : [word]))) {
      if (cells(lines.at(-1) + part.trimEnd()) > most) lines.push("");
      lines[lines.length - 1] += part;
    }
    return lines.map(each => each.trimEnd());
  }

  class Scene {
    boxes = [];
    texts = [];
    height = MARGIN;

    constructor(width, title) {
      this.width = width;
      this.paragraph(title);
      this.height += line / 2;
    }

    // `y` is the text's middle, and `anchor` the share of it that lies before that place. Upright text reads upwards.
    write(words, x, y, { anchor = 0, isUpright = false, fill = BLACK } = {}) {
      const [back, down] = [anchor * cell * cells(words), 0.33 * size];
      this.texts.push({ words, isUpright, fill, x: isUpright ? x + down : x - back, y: isUpright ? y + back : y + down });
    }

    paragraph(words) {
      for (const each of words ? wrapped(words, (this.width - 2 * MARGIN) / cell) : []) {
        this.write(each, MARGIN, this.height + line / 2);
        this.height += line;
      }
    }
  }

  function tokens({ title, boxes, marks, panels }) {
    const scene = new Scene(WIDTH, title);
    const roleOf = mark => Object.keys(underlines).find(role => mark.marks.includes("rr-" + role));
    const underline = (role, x, y, width) => scene.boxes.push({ x, y, width, height: 1.2, fill: channels(underlines[role]) });
    for (const { heading, values, limit } of panels) {
      scene.paragraph(heading);
      for (const [place, words, column, row, length] of boxes) {
        const [x, y, width] = [MARGIN + cell * column, scene.height + 1.35 * line * row, cell * length];
        const share = values[place] / limit;
        scene.boxes.push({ x, y, width, height: line, fill: colour(share) });
        if (marks[place].marks.includes("rr-recall")) scene.boxes.push({ x, y, width, height: line });
        if (roleOf(marks[place])) underline(roleOf(marks[place]), x, y + 1.05 * line, width);
        scene.write(words.trim(), x + width, y + line / 2, { anchor: 1, fill: Math.abs(share) > 0.65 ? WHITE : BLACK });
      }
      scene.height += 1.35 * line * (boxes.at(-1)[3] + 1.6);
    }
    [...new Set(marks.map(roleOf).filter(Boolean))].forEach((role, number) => {
      underline(role, MARGIN + 58 * number, scene.height + line / 2, 11);
      scene.write(role, MARGIN + 58 * number + 14, scene.height + line / 2);
    });
    scene.height += line + MARGIN;
    return scene;
  }

  // Without `names` for both axes, rows and columns are numbered.
  function heatMap({ title, values, names, x_title: xTitle, y_title: yTitle, unit, low, high }) {
    const [nRows, nColumns] = [values.length, values[0].length];
    const labels = cell * (names ? Math.max(...names.map(cells)) : 3) + 3;
    const [across, down] = names ? [line, line] : [165 / nColumns, Math.max(60 / nRows, Math.min(6, 115 / nRows))];
    const [left, width, height] = [MARGIN + line + labels, across * nColumns, down * nRows];
    const scene = new Scene(Math.max(WIDTH, left + width + 8), title);
    const top = scene.height;
    const isLabelled = (place, pitch) => names || place % [1, 2, 5, 10, 20, 50].find(step => step * pitch >= 12) === 0;
    values.forEach((own, row) => {
      const y = top + down * row;
      own.forEach((value, column) =>
        scene.boxes.push({ x: left + across * column, y, width: across, height: down, fill: colour(value / high) }),
      );
      if (isLabelled(row, down)) scene.write(names?.[row] ?? `${row}`, left - 3, y + down / 2, { anchor: 1 });
    });
    values[0].forEach((_, column) => {
      const x = left + across * (column + 0.5);
      if (names) scene.write(names[column], x, top + height + 3, { anchor: 1, isUpright: true });
      else if (isLabelled(column, across)) scene.write(`${column}`, x, top + height + 0.7 * line, { anchor: 0.5 });
    });
    scene.write(yTitle, MARGIN + line / 2, top + Math.max(height, cell * cells(yTitle)) / 2, { anchor: 0.5, isUpright: true });
    const below = top + height + (names ? labels : line) + line;
    scene.write(xTitle, left + width / 2, below, { anchor: 0.5 });
    const [barLeft, barTop] = [scene.width / 2 - 40, below + line];
    for (let step = 0; step <= 40; step++) {
      const fill = colour((low + ((high - low) * step) / 40) / high);
      scene.boxes.push({ x: barLeft + 2 * step, y: barTop, width: 2.2, height: 6, fill });
    }
    scene.write(`${+low.toPrecision(3)}`, barLeft - 3, barTop + 3, { anchor: 1 });
    scene.write(`${+high.toPrecision(3)}`, barLeft + 85, barTop + 3);
    scene.write(unit, scene.width / 2, barTop + 6 + 0.7 * line, { anchor: 0.5 });
    scene.height = barTop + 6 + 1.2 * line + MARGIN;
    return scene;
  }

  const short = number => +number.toFixed(3);

  function svg({ width, height, boxes, texts }) {
    const escaped = words => words.replace(/[&<>]/g, letter => `&#${letter.charCodeAt(0)};`);
    return [
      `<?xml version="1.0" encoding="utf-8"?>`,
      `<svg xmlns="http://www.w3.org/2000/svg" width="${short(width)}pt" height="${short(height)}pt" xml:space="preserve"`,
      ` viewBox="0 0 ${short(width)} ${short(height)}" font-family="DejaVu Sans Mono, monospace" font-size="${size}">`,
      `<rect width="100%" height="100%" fill="white"/>`,
      ...boxes.map(({ fill, ...box }) => {
        const place = Object.entries(box).map(([name, value]) => `${name}="${short(value)}"`);
        const paint = fill ? `fill="rgb(${fill})" shape-rendering="crispEdges"` : `fill="none" stroke="black" stroke-width="0.6"`;
        return `<rect ${place.join(" ")} ${paint}/>`;
      }),
      ...texts.map(({ words, x, y, isUpright, fill }) => {
        const place = `translate(${short(x)} ${short(y)})${isUpright ? " rotate(-90)" : ""}`;
        return `<text transform="${place}" fill="rgb(${fill})">${escaped(words)}</text>`;
      }),
      "</svg>",
    ].join("\n");
  }

  // Letters are outlines, so that the file needs no font. It is all ASCII, so lengths are counts of bytes.
  function pdf({ width, height, boxes, texts }) {
    const used = [...new Set(texts.flatMap(({ words }) => [...words]))].filter(letter => letters[letter]?.[1]);
    const numbers = (...all) => all.map(short).join(" ");
    const paint = fill => numbers(...fill.map(channel => channel / 255)) + " rg";
    const stream = (entries, content) => `<< ${entries} /Length ${content.length} >>\nstream\n${content}\nendstream`;
    const drawing = boxes.map(box => {
      const shape = numbers(box.x, height - box.y - box.height, box.width, box.height) + " re";
      return box.fill ? `${paint(box.fill)} ${shape} f` : `0.6 w ${shape} S`;
    });
    for (const { words, x, y, isUpright, fill } of texts) {
      const turn = (isUpright ? [0, 1, -1, 0] : [1, 0, 0, 1]).map(part => (part * size) / 1000);
      const steps = [...words].map(letter => {
        const outline = used.includes(letter) ? `/L${used.indexOf(letter)} Do ` : "";
        return `${outline}1 0 0 1 ${short((1000 * cell * cells(letter)) / size)} 0 cm`;
      });
      drawing.push(`q ${paint(fill)} ${numbers(...turn, x, height - y)} cm ${steps.join(" ")} Q`);
    }
    const forms = used.map((_, place) => `/L${place} ${place + 5} 0 R`).join(" ");
    const objects = [
      "<< /Type /Catalog /Pages 2 0 R >>",
      "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
      `<< /Type /Page /Parent 2 0 R /MediaBox [0 0 ${numbers(width, height)}] /Contents 4 0 R /Resources << /XObject << ${forms} >> >> >>`,
      stream("", drawing.join("\n")),
      ...used.map(letter => stream("/Type /XObject /Subtype /Form /BBox [-2000 -2000 3000 3000]", letters[letter][1])),
    ];
    let [file, index] = ["%PDF-1.4\n", `xref\n0 ${objects.length + 1}\n0000000000 65535 f \n`];
    objects.forEach((object, place) => {
      index += `${file.length}`.padStart(10, "0") + " 00000 n \n";
      file += `${place + 1} 0 obj\n${object}\nendobj\n`;
    });
    return `${file}${index}trailer\n<< /Size ${objects.length + 1} /Root 1 0 R >>\nstartxref\n${file.length}\n%%EOF\n`;
  }

  function offer(item, name, scene) {
    const stem = name.toLowerCase().match(/[\p{L}\p{N}]+/gu).join("_");
    for (const link of item.querySelectorAll("a.rr-download")) {
      const format = link.download.split(".").at(-1);
      URL.revokeObjectURL(link.href);
      link.href = URL.createObjectURL(new Blob([{ svg, pdf }[format](scene)], { type: link.type }));
      link.download = `${link.dataset.prefix}${stem.slice(0, 100)}.${format}`;
    }
  }

  window.RelrecallPictures = {
    tokens: (item, name, view) => offer(item, name, tokens(view)),
    heatMap: (item, map) => offer(item, map.title, heatMap(map)),
  };
})
