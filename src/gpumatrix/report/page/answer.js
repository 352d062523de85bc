// The answer above the grid, once a GPU is known: what has run there, and then what `check` says.
const HEADLINES = {
  expected: "Expected to work on",
  incompatible: "Does not work on",
  unknown: "Not known to work on",
};

function machineOf({ gpu, name, driver, platform }) {
  const system = { "linux-aarch64": " (Arm)", "windows-x86_64": " (Windows)" }[platform] ?? "";
  return name + system + (driver && gpu !== "cpu" ? ` with driver ${driver}` : "");
}

// The first errors, or else the warnings, are in sight, since one package's fix may not do for the next.
// The rest is a click away.
function findingsOf({ status, findings }) {
  const errors = findings.filter(({ severity }) => severity === "error");
  const warnings = findings.filter(({ severity }) => severity === "warning");
  const shown = (status === "incompatible" ? errors : warnings).slice(0, status === "expected" ? 1 : 2);
  const rest = [...new Set([...errors, ...warnings, ...findings])].filter(
    (finding) => !shown.includes(finding),
  );
  const summary = shown.length ? `${rest.length} more` : counted(rest.length, "note");
  return [findingList(shown), rest.length > 0 && folded(summary, findingList(rest))];
}

function installation(query, { install, drivers = {}, pythons = [], assumes }) {
  const python = pythonAmong(pythons, query.python);
  const addsLibraries = install.some((pin) => pin.startsWith("nvidia-"));
  const span = pythons.length > 1 ? `${pythons[0]} to ${pythons.at(-1)}` : pythons[0];
  return [
    facts([
      ["Drivers", driverRange(drivers ?? {})],
      ["Python", span],
      [
        "Assuming",
        assumes?.length > 0 &&
          assumes.join("; ") + (addsLibraries ? ". The command adds NVIDIA's wheels." : ""),
      ],
    ]),
    installPinsBox(install, python),
  ];
}

function wishesGivenUp(query, { pins, judged, suggestion }) {
  const own = isNamed(pins.torch) ? (judged?.torch ?? pins.torch) : null;
  const offered = suggestion.pins[0].replace("torch==", "");
  const wishes = [];
  if (own && withoutLabel(own) !== withoutLabel(offered)) wishes.push(`torch ${withoutLabel(own)}`);
  else if (own && own !== offered)
    wishes.push(own.includes("+") ? `the +${own.split("+")[1]} build` : "PyPI's build");
  if (suggestion.needs_other_python) wishes.push(`Python ${query.python}`);
  if (suggestion.needs_other_driver) wishes.push(`driver ${query.driver}`);
  return (
    wishes.length > 0 && element("p.gave-up", "It gives up ", element("strong", wishes.join(" and ")), ".")
  );
}

const pinTags = (pins) => tagList(pins.map((pin) => pin.replace("==", "\u00a0")));

function nearestStack(query, found, title) {
  return element(
    "div.nearest",
    element("h3", mark("expected"), title),
    pinTags(found.suggestion.pins),
    wishesGivenUp(query, found),
    installation(query, found.suggestion),
  );
}

function judgedTags(query, found) {
  const judged = Object.entries(found.judged ?? {}).filter(
    ([name]) => !/^nvidia-|-(pjrt|plugin|libs|bindings)$/.test(name),
  );
  const texts = judged.length
    ? judged.map(([name, version]) => pinText(name, version))
    : termsOf(found.pins).map(termText);
  return tagList([...texts, ...(query.python ? [pinText("python", query.python)] : [])]);
}

// With no pins, `check` names the newest torch for the machine.
function newestCard(query, found, choices) {
  const isFit = found.status === "expected" && !found.suggestion.needs_other_python;
  if (!isFit) {
    const headline = `No torch is known to work on ${machineOf(query)}${query.python ? ` and Python ${query.python}` : ""}`;
    return card("unknown", headline, findingsOf(found), nearestStack(query, found, "The newest that would"));
  }
  const headline = `The newest torch that is expected to work on ${machineOf(query)}`;
  return card(
    "expected",
    headline,
    pinTags(found.suggestion.pins),
    findingsOf(found),
    installation(query, found.suggestion),
    choices,
  );
}

function checkCard(query, pins, found, ask) {
  const choices = choicesAround(query, pins, found, ask);
  if (!isNamed(pins.torch) && !pins.other && found.suggestion) return newestCard(query, found, choices);
  const isAboutTorchAlone = pins.other && !found.pins.other;
  const terms = termsOf(pins);
  const body = [
    judgedTags(query, found),
    isAboutTorchAlone && element("p.quiet", `This torch does not work there, with or without ${pins.other}.`),
    found.status === "expected" && element("p.quiet", data.meanings.expected),
    findingsOf(found),
  ];
  if (found.status === "expected" && found.install) {
    body.push(
      installation(query, found),
      choices,
      folded("Ask this in a terminal", checkBox("The same answer.", query, terms)),
    );
  } else if (found.suggestion) {
    body.push(nearestStack(query, found, "The nearest stack that should work"), choices);
    body.push(folded("Ask this in a terminal", checkBox("The same answer.", query, terms)));
  } else {
    const caption =
      found.status === "incompatible" ? "Get the nearest stack that should work." : "Ask this in a terminal.";
    body.push(choices, checkBox(caption, query, terms));
  }
  return card(found.status, `${HEADLINES[found.status]} ${machineOf(query)}`, body);
}

// Where no answer of `check` is held, the table may still have a stack that matches.
function tableCard(query, seen, parts, actions) {
  const command = checkBox("Ask the whole question, offline.", query);
  const expected = bestOf(withStatus(seen, "expected"));
  if (expected) {
    const headline = `A matching stack of this table is expected to work on ${machineOf(query)}`;
    const offer = cellOffer(expected, actions.openCell);
    return card(
      "expected",
      headline,
      offer,
      canBeHad(expected) ? folded("Ask this in a terminal", command) : command,
    );
  }
  const refusal = withStatus(seen, "driver")[0] ?? withStatus(seen, "incompatible")[0];
  const failedToLoad = shardsFor(query).some((name) => shards.get(name) === null);
  return card(
    "unknown",
    "This page holds no answer to that question",
    failedToLoad &&
      element("p.alert", "A file of answers is missing, or is newer than this page. Try reloading."),
    refusal && [
      element("p.quiet", "One stack of this table matches, and does not work there:"),
      pinList(refusal.cell),
      element(
        "p",
        refusal.reason,
        " ",
        button("link", "Details", () => actions.openCell(refusal.cell)),
      ),
      refusal.fix && element("p", "Fix: ", refusal.fix),
    ],
    parts,
    command,
  );
}

// A stack of the table that fits the question and can be had exactly as it was judged.
function lockedOffer(seen, openCell) {
  const cell = bestOf(withStatus(seen, "expected").filter(({ cell }) => canBeHad(cell)));
  if (!cell) return null;
  const summary = `This table has ${cell.image ? "an image" : "a lock"} of a matching stack: ${orderedPins(cell.pins).join(", ")}`;
  return element("div.card.aside", folded(summary, cellOffer(cell, openCell)));
}

// `actions` are { openCell(cell), ask(packages) }. The question's files must have been loaded.
function answer(query, actions) {
  const seen = matchingCells(query);
  const ran = runCard(query, seen, actions.openCell);
  const { pins, answer: found } = heldAnswerTo(query);
  if (found) {
    const outdated =
      "These answers come from an earlier version of gpumatrix than the table. The terminal has the last word.";
    return [
      ran,
      checkCard(query, pins, found, actions.ask),
      surroundings.answersAreOutdated && element("p.alert", outdated),
      lockedOffer(seen, actions.openCell),
    ];
  }
  if (withStatus(seen, "pass").some(({ cell }) => canBeHad(cell))) return ran;
  return [ran, tableCard(query, seen, partChoices(query, actions.ask), actions)];
}
