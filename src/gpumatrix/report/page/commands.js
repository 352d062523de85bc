// The commands that a visitor copies. Each runs as it is in an empty folder, on Linux with uv.
const shellWord = (text) => (/^[\w.+=:@%/-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const shellLine = (...words) => words.flat().map(shellWord).join(" ");

function commandBox(caption, command) {
  const words = command.split(/( |\n)/).map((part) => (part.trim() ? element("span", part) : part));
  const code = element("code", words);
  const copy = button("copy", "Copy", async () => {
    getSelection().selectAllChildren(code);
    // The clipboard API is missing on plain http.
    const copied = await (navigator.clipboard?.writeText(command).then(
      () => true,
      () => false,
    ) ?? false);
    copy.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  });
  return element("div.command", element("div", element("p", caption), copy), code);
}

// How a command names a file beside this page.
function addressForShell(file) {
  const address = addressOf(file);
  const path = decodeURIComponent(address.pathname).replace(/^\/(?=[A-Za-z]:)/, "");
  return address.protocol === "file:" ? path : address.href;
}

// gpumatrix is on no package index. A page on a disk may lie in its repository, and others know its address.
function ownSource() {
  if (surroundings.isInCheckout && location.protocol === "file:")
    return addressForShell("..").replace(/\/$/, "");
  return surroundings.gitAddress;
}

function gpumatrixBox(caption, ...words) {
  const source = ownSource();
  if (source)
    return commandBox([caption, needsUv()], shellLine("uvx", "--from", source, "gpumatrix", ...words));
  const how = " To get gpumatrix, run “pip install .” in a clone of its repository.";
  return commandBox([caption, element("span.quiet", how)], shellLine("gpumatrix", ...words));
}

const needsUv = () => element("span.quiet", " Needs uv (pip install uv).");

// The loader does not look into NVIDIA's wheels. ONNX Runtime would then compute on the CPU without an error.
function libraryPath(backend) {
  // Some builds on PyTorch's index hold those libraries themselves.
  const folders = `-path "*/nvidia/*/lib"${backend ? ' -o -path "*/torch/lib"' : ""}`;
  const found = `$(find "$VIRTUAL_ENV"/lib -maxdepth 5 ${folders} | paste -sd:)`;
  return `export LD_LIBRARY_PATH=${found}\${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}`;
}

function installBox(caption, { python, backend, names, requirements }) {
  const needsPath = names.some((name) => packageOf(name).needsLibraryPath);
  const install = ["uv", "pip", "install", "--python", ".venv"];
  // With --torch-backend, uv would look for these on PyTorch's index alone.
  const onlyOnPypi = names.flatMap((name) => packageOf(name).onlyOnPypi ?? []);
  const later = backend ? requirements.filter((requirement) => onlyOnPypi.includes(requirement)) : [];
  const atOnce = requirements.filter((requirement) => !later.includes(requirement));
  const lines = [
    shellLine("uv", "venv", "--python", python),
    needsPath && `echo ${shellWord(libraryPath(backend))} >> .venv/bin/activate`,
    shellLine(install, backend ? ["--torch-backend", backend] : [], atOnce),
    later.length > 0 && shellLine(install, later),
    ". .venv/bin/activate",
  ];
  return commandBox([caption, needsUv()], lines.filter(Boolean).join(" &&\n"));
}

// With no wish, one that most packages have wheels for.
function pythonAmong(pythons, wished) {
  const preferred = [wished, "3.12", "3.11", "3.13"].filter(Boolean);
  return preferred.find((python) => !pythons.length || pythons.includes(python)) ?? pythons.at(-1);
}

function installPinsBox(requirements, python) {
  return installBox("Install it in a new venv.", {
    python,
    backend: requirements.map((pin) => /^torch==.*\+(\w+)$/.exec(pin)?.[1]).find(Boolean),
    names: requirements.map((pin) => /^[\w.-]+/.exec(pin)[0]),
    requirements,
  });
}

// pip would leave out what is built from source, and refuse an overridden pin.
const pipCanInstall = (cell) => Boolean(cell.lock) && Object.keys(cell.sources).length === 0;

const dockerPlatform = (cell) => (cell.platform === ARM ? ["--platform=linux/arm64"] : []);

function commandBoxes(cell) {
  const onArm = cell.platform === ARM ? ", on an Arm machine" : "";
  const imageCaption = cell.blessed
    ? "Pull the image that was tested."
    : "Pull the image. It has not passed on this GPU.";
  return [
    cell.image && commandBox(imageCaption, shellLine("docker", "pull", dockerPlatform(cell), cell.image)),
    cell.image &&
      !cell.blessed &&
      gpumatrixBox(
        "Then test it on your machine.",
        "verify",
        cell.image,
        "--table",
        addressForShell("table.json"),
      ),
    cell.lock &&
      !pipCanInstall(cell) &&
      element(
        "p.quiet",
        "Not all of its packages are plain releases, so pip alone cannot install its lock. In its project, ",
        element("code", "gpumatrix wheelhouse"),
        " saves them all.",
      ),
    pipCanInstall(cell) &&
      installBox(`${cell.image ? "Or install" : "Install"} its lock in a new venv${onArm}.`, {
        python: cell.pins.python,
        backend: cell.torch_backend,
        names: Object.keys(cell.pins),
        requirements: ["-r", addressForShell(cell.lock)],
      }),
  ];
}

// A Dockerfile builds only together with the other files of its folder.
function buildBox(cell) {
  const files = surroundings.contexts[cell.stack];
  if (!cell.dockerfile || !files?.length || !pipCanInstall(cell)) return null;
  const folder = cell.dockerfile.replace(/\/[^/]*$/, "");
  const build = ["docker", "build", ...dockerPlatform(cell), "--tag", "gpumatrix-stack"];
  if (location.protocol === "file:")
    return commandBox("Or build its image.", shellLine(build, addressForShell(folder)));
  const addresses = `${addressOf(folder)}/{${files.map(encodeURI).join(",")}}`;
  const download = shellLine("curl", "-fsS", "--create-dirs", "-o", "#1", addresses);
  return commandBox("Or build its image.", `${download} &&\n${shellLine(build, ".")}`);
}

// The words that put a question to `check`, and the terms that it has no words for.
function checkWords(query, terms) {
  const words = ["check", "--gpu", query.gpu === "cpu" ? "cpu" : query.name];
  if (query.driver) words.push("--driver", query.driver);
  if (query.python) words.push("--python", query.python);
  if (query.platform === "windows-x86_64") words.push("--platform", "windows");
  const pins = new Map();
  const leftOut = [];
  for (const term of terms) {
    const { name, extras, version, label } = term;
    const isOneVersion = version?.includes(".") && !isRange(term);
    if (term.text || (isSystemPin(name) && version && !isOneVersion)) leftOut.push(term);
    if (name === "cuda" && isOneVersion) words.push("--torch-backend", labelOf(version));
    if (term.text || isSystemPin(name)) continue;
    let specifier = specifierOf(term);
    // pip takes a label only after one exact version.
    if (label && /^==[^*]*$/.test(specifier)) specifier += `+${label}`;
    else if (label) words.push("--torch-backend", label);
    const earlier = pins.get(name) ?? distributionOf(name) + (extras ? `[${extras}]` : "");
    pins.set(name, earlier + (specifier && /[<>=]/.test(earlier) ? "," : "") + specifier);
  }
  if (!pins.size && words.includes("--torch-backend")) pins.set("torch", "torch");
  return { words: [...words, ...pins.values()], leftOut };
}

function checkBox(caption, query, terms = query.terms) {
  const { words, leftOut } = checkWords(query, terms);
  return [
    gpumatrixBox(caption, ...words),
    leftOut.length > 0 &&
      element(
        "p.alert",
        `The command leaves out “${leftOut.map(termText).join("”, “")}”, which it cannot be asked.`,
      ),
  ];
}
