/* The election in meshcore/_shrink. tests/integration/shrink/test_model.py checks it with spin.
 *
 * The property: of any two worlds that are confirmed, one has come of the other.
 *
 * The model allows every behaviour of the code, and more:
 * - It has no clocks. Any rank may pause for any time between two steps, and need never learn of a
 *   decision. That covers freezes, splits, lost messages and every timeout.
 * - It has no attempt numbers. They only stop coordinators, and here any rank may decide at any time.
 * - Every rank that has reached a roster may have voted in it, for any number of coordinators. A
 *   coordinator counts any subset of those votes, which covers ranks that are late or refused.
 * - A coordinator discounts all deaths that it could prove. Fewer would only need more votes.
 * - Adopting, warning and confirming are one step. A rank that stops in between confirms nothing.
 * - A crash also stands for an exit, a closed world, a failed shrink and a newcomer that withdraws.
 * - Any decision may admit any of the newcomers, even one that another decision has admitted.
 *
 * It leaves out min_size, with which the caller gives up this property. In every roster but the
 * first, all members are candidates.
 *
 * Its bounds are given with -D: RANKS, DECISIONS in all rosters together, the set HOST_A of the
 * ranks on the first of two hosts, the set EXCLUDABLE of the ranks that `exclude` may name, the
 * first roster's CANDIDATES, the NEWCOMERS, which are not in that roster, and the MORTAL ranks,
 * which may crash. A set of ranks is a bit mask, and ranks keep their first numbers.
 */

#define ALL ((1 << RANKS) - 1)
#define ME (1 << _pid)
#define MY_HOST ((HOST_A & ME) -> HOST_A : ALL & ~HOST_A)
#define SIZE(s) (((s) & 1) + ((s) >> 1 & 1) + ((s) >> 2 & 1) + ((s) >> 3 & 1) + ((s) >> 4 & 1))
#define LEFT_OUT 255
#define WAITING 254
#ifndef NEWCOMERS
#define NEWCOMERS 0
#endif
#ifndef MORTAL
#define MORTAL ALL
#endif
#define FIRST (ALL & ~NEWCOMERS)
#define IS_MEMBER ((alive & ME) && roster < WAITING)
#ifndef CANDIDATES
#define CANDIDATES FIRST
#endif
#define CANDIDATES_OF(r) (r == 0 -> CANDIDATES : members[r])

/* Roster 0 is the first world. Each decision (an Outcome) makes one more. */
byte rosters = 1;
byte parent[DECISIONS + 1];
byte ancestors[DECISIONS + 1];  /* A set of rosters. */
byte members[DECISIONS + 1] = FIRST;
byte voters[DECISIONS + 1] = FIRST;  /* The old members and the excluded voters. */
byte outsiders[DECISIONS + 1];
byte confirmed_by[DECISIONS + 1] = FIRST;  /* And the newcomers that have been admitted. */

byte alive = ALL;
byte warned;

#ifdef NO_CONFIRMATION
#define IS_WORLD(r) (confirmed_by[r] != 0)
#else
#define IS_WORLD(r) ((confirmed_by[r] & voters[r]) == voters[r])
#endif

hidden byte i, j, dead, electorate, gets_warnings;

inline check() {
  for (i : 1 .. rosters - 1) {
#ifdef NO_WORLD
    assert(!(IS_WORLD(i) && members[i] != FIRST));
#endif
#ifdef NO_WORLD_OF_NEWCOMERS
    assert(!(IS_WORLD(i) && !(members[i] & FIRST)));
#endif
#ifdef NO_WORLD_OF_A_MINORITY
    assert(!(IS_WORLD(i) && 2 * SIZE(voters[i]) < RANKS));
#endif
    for (j : 1 .. i - 1) {
      assert(!(IS_WORLD(i) && IS_WORLD(j)) || (ancestors[i] & (1 << j)))
    }
  }
}

/* Membership.adopt, the rest of voting.elect, and forming.confirm. */
inline adopt(r) {
  if
  :: voters[r] & ME ->
#ifndef NO_WARNING
     warned = warned | (CANDIDATES_OF(roster) & ~members[r] & MY_HOST);
#endif
     confirmed_by[r] = confirmed_by[r] | ME
  :: else
  fi;
  roster = ((members[r] & ME) -> r : LEFT_OUT);
  check()
}

/* Ballot._ask and Tally.outcome. */
inline decide() {
#ifdef REFUSAL_IS_DEATH
  dead = members[roster] & ~votes & ~ME;  /* A firewall can make any port refuse. */
#else
  gets_warnings = CANDIDATES & ME;  /* Or it is a candidate of a later world that is confirmed. */
  for (i : 1 .. roster) {
    gets_warnings = gets_warnings || (IS_WORLD(i) && (i == roster || (ancestors[roster] & (1 << i))))
  }
#ifdef NEW_CANDIDATES_DISCOUNT
  gets_warnings = true;
#endif
  dead = ((gets_warnings && !(warned & ME)) -> members[roster] & ~votes & ~alive & MY_HOST : 0);
#endif
  electorate = SIZE(members[roster]) - SIZE(dead);
#ifndef NO_OUTSIDERS
  electorate = electorate + (IS_WORLD(roster) -> 0 : outsiders[roster]);
#endif
  if
#ifdef NO_MAJORITY
  :: votes & ~excluded ->
#else
  :: (votes & ~excluded) && 2 * SIZE(votes) > electorate ->
#endif
     parent[rosters] = roster;
     ancestors[rosters] = ancestors[roster] | (1 << roster);
     voters[rosters] = votes;
     members[rosters] = (votes & ~excluded) | admitted;
     outsiders[rosters] = electorate - SIZE(votes & ~excluded);
     confirmed_by[rosters] = 0;
     rosters++;
     adopt(rosters - 1)
  :: else
  fi;
  votes = 0;
  excluded = 0;
  admitted = 0
}

active [RANKS] proctype rank() {
  byte roster = ((NEWCOMERS & ME) -> WAITING : 0);
  byte votes, excluded, admitted, other;
end:
  do
  :: atomic {  /* Coordinate a ballot. */
       IS_MEMBER && (CANDIDATES_OF(roster) & ME) && rosters <= DECISIONS ->
       for (other : 0 .. RANKS - 1) {
         if
         :: confirmed_by[roster] & members[roster] & (1 << other) ->
            votes = votes | (1 << other);
            if
            :: EXCLUDABLE & (1 << other) -> excluded = excluded | (1 << other)
            :: true
            fi
         :: NEWCOMERS & ~members[roster] & (1 << other) -> admitted = admitted | (1 << other)
         :: true
         fi
       };
       other = 0;
       d_step { decide() }
     }
  :: atomic {  /* Learn of a decision. */
       IS_MEMBER && rosters > 1 ->
       select (other : 1 .. rosters - 1);
       d_step {
         if
         :: parent[other] == roster -> adopt(other)
         :: else
         fi;
         other = 0
       }
     }
  :: atomic {  /* Lobby.receive and await_admission. */
       (alive & ME) && roster == WAITING && rosters > 1 ->
       select (other : 1 .. rosters - 1);
       d_step {
         if
#ifdef EARLY_ADMISSION
         :: members[other] & ~members[parent[other]] & ME ->
#else
         :: (members[other] & ~members[parent[other]] & ME) && IS_WORLD(other) ->
#endif
            confirmed_by[other] = confirmed_by[other] | ME;
            roster = other
         :: else
         fi;
         other = 0
       }
     }
  :: d_step { alive & ME & MORTAL -> alive = alive & ~ME; roster = LEFT_OUT }  /* Crash. */
  od
}
