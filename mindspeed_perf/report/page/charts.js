// The charts over the whole run: step time, loss, memory and the rank heat map.

const EPISODE_HEIGHT = 19;

/** `points` holds the least, median and greatest value of each range in `steps`. */
function lineChart(section, { steps, breaks, ...history }, points, { colour, unit, fromZero, marks = [] }) {
  const episodes = history.episodes.filter(({ chart }) => chart === section.id);
  const ceiling = 6 + episodes.length * EPISODE_HEIGHT;
  const values = points.flat().filter((value) => value !== null);
  const [least, most] = [fromZero ? 0 : Math.min(...values), Math.max(...values)];
  const margin = (most - least) * 0.08 || Math.abs(most) * 0.08 || 1;
  const [low, high] = [fromZero ? 0 : least - margin, most + margin];
  const [first, last] = [steps[0][0] - 0.5, steps[steps.length - 1][1] + 0.5];
  const x = (step) => plot.left + ((step - first) / (last - first)) * plot.width;
  const y = (value) => ceiling + ((high - value) / (high - low)) * (plot.bottom - ceiling);
  const middle = (index) => x((steps[index][0] + steps[index][1]) / 2);

  /** A line above the chart for as long as the fault lasted, with dashes down from its onset and its end. */
  function paintEpisode(episode, row) {
    const [from, to] = [episode.first - 0.5, (episode.last ?? last) + 0.5].map((step) => x(clamp(step, first, last)));
    const [shade, under] = [episode.last === null ? plot.alarm : plot.quiet, (row + 1) * EPISODE_HEIGHT - 5];
    plot.box(shade, from, under, Math.max(to - from, 2), 3);
    for (const edge of [episode.has_onset && from, episode.last !== null && to].filter(Boolean)) {
      for (let dash = under; dash < plot.bottom - 3; dash += 7) plot.box(shade, Math.round(edge), dash, 1, 3);
    }
    const { width } = plot.pen.measureText(episode.label);
    const start = Math.max(0, Math.min(from, plot.left + plot.width - width));
    plot.box(plot.card, start - 2, under - 13, width + 4, 13);
    plot.text(episode.label, start, under - 7, "left", shade);
  }

  function paint() {
    const { pen } = plot;
    for (const value of ticks(low, high, 5)) {
      plot.box(plot.rule, plot.left, Math.round(y(value)), plot.width, 1);
      plot.labelLeft(formatted(value, 6) + unit, y(value));
    }
    for (const step of ticks(first, last, plot.width / 70, 1)) plot.labelBelow(formatted(step), x(step));
    // A restart follows a checkpoint closely, so each has its own row of labels.
    const labelledUntil = {};
    for (const { step, title } of marks) {
      plot.box(title === "Restart" ? plot.ink : plot.quiet, Math.round(x(step)), ceiling, 1, plot.bottom - ceiling);
      if (x(step) < labelledUntil[title]) continue;
      const { width } = pen.measureText(title);
      const start = x(step) + width + 3 < x(last) ? x(step) + 3 : x(step) - width - 3;
      plot.text(title, start, plot.bottom - (title === "Restart" ? 22 : 8), "left");
      labelledUntil[title] = x(step) + width + 6;
    }
    episodes.forEach(paintEpisode);
    pen.beginPath();
    points.forEach(([bottom, median, top], index) => {
      if (median === null) return;
      const [from, to] = [x(steps[index][0] - 0.5), x(steps[index][1] + 0.5)];
      plot.box(`${colour}55`, from, y(top), to - from, y(bottom) - y(top));
      // A gap stays a gap; the round cap makes a dot of a point between two gaps.
      if (!index || points[index - 1][1] === null || breaks.includes(index)) pen.moveTo(middle(index) - 0.5, y(median));
      pen.lineTo(middle(index), y(median));
    });
    Object.assign(pen, { strokeStyle: colour, lineWidth: points.length > 1 ? 1.8 : 6, lineCap: "round", lineJoin: "round" });
    pen.stroke();
  }

  function indexAt(at) {
    const distances = steps.map((_, index) => Math.abs(middle(index) - at));
    return distances.indexOf(Math.min(...distances));
  }

  const inTimeline = (index) => (TIMELINE ? TIMELINE.find(steps[index]) : -1);

  const episodeText = (one) => `${one.label}, from step ${one.first}${one.last === null ? "" : ` to ${one.last}`}`;

  function lines(index) {
    if (points[index][1] === null) return [stepsText(steps[index]), "no finite value"];
    const [bottom, median, top] = points[index].map((value) => formatted(value, 5) + unit);
    return [
      stepsText(steps[index]),
      bottom === top ? median : `median ${median}, from ${bottom} to ${top}`,
      ...new Set(marks.filter(({ step }) => indexAt(x(step)) === index).map(({ title }) => title)),
      ...episodes.filter((one) => one.first <= steps[index][1] && steps[index][0] <= (one.last ?? last)).map(episodeText),
      inTimeline(index) >= 0 && "A click or Enter opens its timeline",
    ];
  }

  let cursor = -1;
  function move(right, down) {
    cursor = clamp(cursor + right + 10 * down, 0, steps.length - 1);
    return [middle(cursor), y(points[cursor][1] ?? low), lines(cursor)];
  }

  function open(index) {
    if (index >= 0 && inTimeline(index) >= 0) TIMELINE.open(inTimeline(index));
  }

  const canvas = section.querySelector("canvas");
  const describe = (at) => (at < plot.left ? undefined : lines(indexAt(at)));
  const plot = new Plot(canvas, { height: 164 + ceiling, left: 64, paint, describe, move });
  canvas.addEventListener("click", (event) => open(indexAt(event.offsetX)));
  canvas.addEventListener("keydown", (event) => event.key === "Enter" && open(cursor));
}

const heatRamp = () => (DARK_THEME.matches
  ? [[44, 46, 54], [112, 84, 44], [214, 110, 52], [255, 74, 84]]
  : [[253, 247, 234], [253, 214, 140], [240, 120, 60], [160, 25, 45]]);

function heatColour(share) {
  const ramp = heatRamp();
  const place = clamp(share, 0, 1) * (ramp.length - 1);
  const below = Math.min(Math.floor(place), ramp.length - 2);
  const mixed = ramp[below].map((from, part) => from + (ramp[below + 1][part] - from) * (place - below));
  return `rgb(${mixed.map(Math.round)})`;
}

function heatMap(section, heat) {
  const choice = section.querySelector("select");
  const rowHeight = clamp(Math.floor(400 / heat.groups.length), 3, 24);
  const lines = () => heat.figures[choice.selectedIndex].lines;
  const edge = (column) => plot.left + Math.round((column * plot.width) / heat.steps.length);
  const isAboveSuspect = (row) =>
    heat.groups.slice(row, row + Math.ceil(18 / rowHeight)).some(({ suspects }) => suspects.length);

  function paint() {
    // Tied to the step's length, so that noise stays pale and one spike does not wash out the rest.
    const worst = Math.max(...lines().map((line) => Math.max(...line.ms) - line.usual_ms));
    const full = (heat.step_ms ? clamp(worst, 0.05 * heat.step_ms, 0.25 * heat.step_ms) : worst) || 1;
    section.querySelector("output").textContent = `0 to ${formatted(full, 2)} ms above the stage's median`;
    section.querySelector(".meaning").textContent = heat.figures[choice.selectedIndex].meaning;
    section.querySelector(".ramp").style.background =
      `linear-gradient(to right, ${heatRamp().map((colour) => `rgb(${colour})`)})`;
    let [labelledAt, suspectAt] = [-Infinity, -Infinity];
    lines().forEach((line, row) => {
      const [{ stage, suspects }, y] = [heat.groups[row], row * rowHeight];
      const startsStage = stage !== heat.groups[row - 1]?.stage;
      const gap = startsStage || rowHeight > 8 ? 1 : 0;
      line.ms.forEach((ms, column) => {
        const colour = ms === null ? "#98a2b3" : heatColour((ms - line.usual_ms) / full);
        plot.box(colour, edge(column), y + gap, edge(column + 1) - edge(column) - 1, rowHeight - gap);
      });
      if (rowHeight >= 12 && !heat.pooled) {
        plot.labelRank(stage, line.rank[0], y + rowHeight / 2 + 1);
      } else if (suspects.length && y - suspectAt >= 12) {
        plot.labelRank(stage, suspects[0], Math.max(y + rowHeight / 2, 6));
        labelledAt = suspectAt = y;
      } else if (startsStage && y - labelledAt >= 12 && !isAboveSuspect(row)) {
        plot.labelLeft(`Stage ${stage}`, (labelledAt = y) + 7);
      }
    });
    const every = Math.ceil((heat.steps.length * 90) / plot.width);
    for (let column = 0; column < heat.steps.length; column += every) {
      plot.labelBelow(formatted(heat.steps[column][0]), (edge(column) + edge(column + 1)) / 2);
    }
  }

  function describe(x, y) {
    const [row, column] = [y / rowHeight, ((x - plot.left) * heat.steps.length) / plot.width].map(Math.floor);
    const line = lines()[row];
    if (!line || !heat.steps[column]) return undefined;
    const [{ stage, ranks }, rank, ms] = [heat.groups[row], line.rank[column], line.ms[column]];
    return [
      `Rank ${rank}, stage ${stage}${hostText(heat.hosts[rank], heat.steps[column][0])}`,
      ranks > 1 && `the longest time of ${ranks} ranks in this row`,
      stepsText(heat.steps[column]),
      ms === null ? "no record" : `${formatted(ms)} ms a step; the stage's median is ${formatted(line.usual_ms)} ms`,
    ];
  }

  let [row, column] = [0, -1];
  function move(right, down) {
    row = clamp(row + down, 0, heat.groups.length - 1);
    column = clamp(column + right, 0, heat.steps.length - 1);
    const [x, y] = [(edge(column) + edge(column + 1)) / 2, (row + 0.5) * rowHeight];
    return [x, y, describe(x, y)];
  }

  const height = heat.groups.length * rowHeight + AXIS_HEIGHT;
  const plot = new Plot(section.querySelector("canvas"), { height, left: 136, paint, describe, move });
  choice.addEventListener("change", () => plot.draw());
}

for (const [key, look] of [
  ["step_ms", { colour: "#2f6fde", unit: " ms", fromZero: true, marks: DATA.history?.marks }],
  ["loss", { colour: "#8f66e0", unit: "", fromZero: false }],
  ["device_gib", { colour: "#1f9d55", unit: " GiB", fromZero: true }],
  ["host_gib", { colour: "#17a2b8", unit: " GiB", fromZero: true }],
]) {
  if (DATA.history?.[key]) lineChart(document.getElementById(key), DATA.history, DATA.history[key], look);
}
if (DATA.heat) heatMap(document.getElementById("heat"), DATA.heat);
