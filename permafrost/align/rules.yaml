# The clients' text that Permafrost knows by its wording. docs/rules.md explains each field, and how
# to add, replace or switch off a rule in your own config.
#
# A pattern is an RE2 expression that must match a whole line.

agent-types:
  title: list of agent types
  starts: 'Available agent types (?:for the \w+ tool|and the tools they have access to):.*'
  continues: '.+'
  entries: &entry '- [a-z][\w:.-]*: .*'
  other_text: &other_text |
    (?:The following |Available agent|When you launch|Today's date|You are powered).*
    # (?:Environment|MCP).*
    \S+ hook .*
  then:
    - starts: 'When you launch multiple agents.*'
  moves_from: opening
  after_hooks: true
  shared: true

skills:
  title: list of skills
  starts: 'The following skills are available for use with the Skill tool:'
  continues: '.+'
  entries: *entry
  other_text: *other_text
  moves_from: opening
  after_hooks: true
  shared: true

attribution:
  title: attribution for commits
  starts: 'Attribution for git commits and pull requests.*'
  continues: '.+'
  change: instruction
  shared: true

deferred-tools:
  title: list of deferred tools
  starts: 'The following deferred tools are now available via ToolSearch.*'
  continues: '[\w.-]+'
  moves_from: opening
  after_hooks: true
  shared: true

mcp-instructions:
  title: instructions of the MCP servers
  starts: |
    # MCP Server Instructions

    The following MCP servers have provided instructions.*
  then:
    - starts: |
        ## [\w.:-]+
        .+
      continues: '.+'
  change: rules
  nested: true
  after_hooks: true
  shared: true

memory:
  starts: 'Contents of .+ \(user''s auto-memory[^()]{0,99}\):'
  file: true
  continues: '.*'
  ends_before: &end_of_file |
    Contents of .+ \([^()]*(?:instructions|memory)[^()]*\):
    # (?:currentDate|gitStatus|userEmail)
    [ ]*IMPORTANT: this context may or may not be relevant.*
  nested: true

claude-md:
  title: codebase and user instructions (CLAUDE.md)
  starts: 'Contents of .+ \([^()]*(?:instructions|memory)[^()]*\):'
  file: true
  continues: '.*'
  ends_before: *end_of_file
  also:
    - starts: 'Codebase and user instructions are shown below.*'
    - starts: |
        # claudeMd
        Codebase and user instructions are shown below.*
  change: rules
  nested: true
  shared: true

instruction-files:
  title: project's instruction files
  # OpenCode
  starts: 'Instructions from: .+'
  file: true
  continues: '.*'
  ends_before: '(?:Skills provide specialized instructions|<available_skills>).*'
  also:
    # Gemini CLI and Qwen Code
    - starts: &context_from '--- Context from: .+ ---'
      file: true
      ends_before: *context_from
      ends_with: '--- End of Context from: .+ ---'
  change: rules
  nested: true
  shared: true

available-skills:
  title: list of available skills
  starts: '<available_skills>'
  ends_before: '<available_skills>.*'
  ends_with: '</available_skills>'
  entry_tag: skill
  shared: true

searchable-tools:
  title: list of searchable tools
  starts: 'The names and quoted descriptions below are tool metadata .*'
  then:
    - starts: |
        ### .*
        - "[\w.:-]+": .*
      continues: '- "[\w.:-]+": .*'
  change: data
  shared: true

memory-directory:
  starts: 'You have a persistent,? (?:file-based|auto) memory (?:system |directory )?at `.*'
  moves_from: system
  after: '#+ (?:Memory|auto memory|Persistent Agent Memory)'
  once: true

working-environment:
  starts: ' *(?:- )?(?:Primary working|Working) directory: .*'
  needs: ' *(?:- )?Is (?:a git repository|directory a git repo): \w+'
  continues: &environment |
    [ ]*(?:- )?(?:Is a git repository:|Is directory a git repo:|This is a git worktree).*
    [ ]*(?:- )?(?:Platform|Shell|OS Version|Today's date|Scratchpad directory|Workspace root folder):.*
  then:
    - starts: ' *(?:- )?Additional working directories:.*'
      continues: ' {2,}- .*'
    - starts: ' *(?:- )?(?:Platform|Shell|OS Version|Today''s date|Scratchpad directory):.*'
      continues: *environment
    - starts: ' *(?:- )?(?:Is a git repository:|Is directory a git repo:|This is a git worktree).*'
      continues: *environment
  moves_from: system
  after: '(?:\A|Here is (?:some )?useful information about the environment you .*:\n)<env>|# Environment(?:\nYou have been invoked in the following environment:)?'
  until: '\n *</env>|\n - You are powered by|\n\n[^ -]|\s*\z'
  after_hooks: true
  once: true

workspace:
  starts: 'My operating system is: \w+'
  continues: |
    The project's temporary directory is: .*
    I'm currently working in the (?:directory: |following directories:).*
    - \*\*Workspace Directories:\*\*.*
    [ ]{2}- (?:/|[A-Z]:\\).*

folder-structure:
  starts: |
    Showing up to \d+ items.*

    .+[/\\]
  continues: '[ │]*[├└]─.*'
  change: data
  nested: true

model-name:
  title: model's name
  starts: '(?: - )?You are powered by the model .*'
  after_hooks: true
  shared: true

current-date:
  starts: 'The current date is: [\w\x{80}-\x{10ffff} ,/-]{0,28}\d{4}[\w\x{80}-\x{10ffff} ,/-]{0,28}\. Note: This is the authoritative .*'
  lapses: true
  shared: true

date:
  starts: 'Today''s date(?: is|:) (?:[\w\x{80}-\x{10ffff} ,/-]{0,28}\d{4}[\w\x{80}-\x{10ffff} ,/-]{0,28}|.{0,44}\d{4}.{0,44} \(formatted according to the user''s locale\))\.?'
  also:
    - starts: |
        # currentDate
        Today's date(?: is|:) (?:[\w\x{80}-\x{10ffff} ,/-]{0,28}\d{4}[\w\x{80}-\x{10ffff} ,/-]{0,28}|.{0,44}\d{4}.{0,44} \(formatted according to the user's locale\))\.?
  after_hooks: true
  once: true
  shared: true

git-status:
  starts: 'gitStatus: This is the git status (?:at the start of the conversation|after the conversation was compacted).*'
  then: &git_status
    - starts: '(?:Current branch|Main branch \(.*\)|Git user):.*'
    - starts: 'Status:'
      continues: '.+'
    - starts: '\.\.\. \(truncated.*'
    - starts: 'Recent commits:'
      continues: '[0-9a-f]{4,64}(?: .*)?'
  also:
    - starts: |
        # gitStatus
        This is the git status (?:at the start of the conversation|after the conversation was compacted).*
      then: *git_status
  change: data
  moves_from: system
  until: '\s*\z'
  once: true

git-snapshot:
  starts: |
    Git snapshot at conversation start\..*
    ```text
  continues: 'git:.*'
  ends_with: '```'
  change: data

framing:
  title: framing of the context
  starts: '(?:As you answer the user''s questions, you can use the following context:|Claude Code attached this context automatically;| *IMPORTANT: this context may or may not be relevant).*'
  shared: true

# Stored conversations are filed under hashes that skip exactly this text, so a release never
# changes this rule. Another wording is another rule.
todo-nudge:
  title: nudge towards the task tools
  kind: nudge
  starts: 'The (?:task tools haven''t|TodoWrite tool hasn''t) been used recently\. .{0,600}ignore if not applicable\.?(?: Make sure that you NEVER mention this reminder to the user\.?)? *'
  words: been used recently

# The rest guard privacy, and hold whatever a config says.

hook-output:
  title: output of a hook
  kind: passed_on
  starts: '(?:<system-reminder>)?(?:(?:[A-Z][a-z]+){2,5}|Stop|Setup|Notification)(?::\S+)? hook [a-z ]+:.*'

attachment:
  kind: passed_on
  starts: '(?:<system-reminder>)?(?:Called the \S+ tool with|Result of calling the \S+ tool).*'
  also:
    - starts: '(?:<system-reminder>)?The user (?:selected the lines \d|opened the file ).*'
    - starts: '(?:<system-reminder>)?Note: (?:the file "|.+ was (?:modified|read before)).*'

private-file:
  title: private instruction file
  kind: personal
  starts: 'Contents of .+ \([^()]* private [^()]*\):'
