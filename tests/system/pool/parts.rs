//! Pipes into and out of a table, parts of one, and appends of rows.

use std::fs;

use crate::rig::pool::Pool;
use crate::rig::{MIB, data};

fn run(pool: &Pool, script: &str) -> String {
    pool.client.shell(&format!("set -eo pipefail; {script}")).expect(0, &[]).stdout
}

#[test]
fn parts_of_a_table_are_what_the_shell_would_cut() {
    let pool = Pool::new(2);
    fs::write(pool.client.scratch().join("t"), data::lineitem(9 * MIB + 77)).unwrap();
    run(
        &pool,
        r#"cat t | pts table put a.t -
        head -c 3000000 t | pts table put a.raw /dev/stdin --param COMPRESSION_LEVEL=0
        pts table append --raw a.raw <(tail -c +3000001 t | head -c 1000)
        tail -c +3001001 t | pts table append --raw a.raw -
        for table in a.t a.raw; do
            pts table get $table - | cmp - t
            pts table get $table part --range 1048570..5MiB; cmp part <(head -c 5242880 t | tail -c +1048571)
            pts table get $table - --range 9MiB.. | cmp - <(tail -c 77 t)
            for rows in 1,1 8000,45000 70000,999999; do
                pts table get $table - --rows ${rows/,/..} | cmp - <(sed -n ${rows}p t)
            done
            pts table get $table - --rows 2..70000 --columns 5,11-12,16 | cmp - <(sed -n 2,70000p t | cut -d'|' -f5,11,12,16)
        done
        test -z "$(pts table get a.t - --rows 999999..)"
        (set +o pipefail; pts table get a.t - 2>errors | head -1 >/dev/null); test ! -s errors"#,
    );
    pool.client.shell("pts table get a.t - --columns 18").expect_one_line(1, &["no column 18"]);
    pool.client.shell("true | pts table put --replace a.t -").expect_one_line(1, &["--allow-empty-source"]);
}

#[test]
fn quoted_rows_and_named_columns_come_from_one_file_of_a_directory() {
    let pool = Pool::new(2);
    let row = |number: usize| format!("{number},\"a, \"\"b\"\"\r\n{number}\",5\" x\r\n");
    let dir = pool.client.scratch().join("dir");
    fs::create_dir_all(dir.join("deep")).unwrap();
    fs::write(
        dir.join("deep/t.csv"),
        "\u{feff}id,Note,size\r\n".to_owned() + &(2..200_000).map(row).collect::<String>(),
    )
    .unwrap();
    for name in ["a", "deep/b", "z"] {
        fs::write(dir.join(name), format!("\"{name}\n").repeat(1000)).unwrap();
    }
    run(&pool, "pts table put a.d dir");
    assert_eq!(run(&pool, "pts table get a.d - --path '*.csv' --rows 150000..150001"), row(150_000) + &row(150_001));
    let projected = |number: usize| format!("\"a, \"\"b\"\"\r\n{number}\",{number}\r\n");
    let got = run(&pool, "pts table get a.d - --path deep/t.csv --columns note,id --rows 50000..");
    assert!(got == (50_000..200_000).map(projected).collect::<String>());
    run(&pool, "pts table get a.d some --path deep >&2; diff -r dir/deep some/deep; test \"$(ls some)\" = deep");
    assert_eq!(run(&pool, "pts table list a.d | awk '{ print $4 }' | xargs"), "PATH a deep deep/b deep/t.csv z\n");
    pool.client.shell("pts table get a.d -").expect_one_line(1, &["4 files", "--path"]);
}

#[test]
fn appended_rows_stay_apart_and_a_batch_goes_in_once() {
    let pool = Pool::new(2);
    run(
        &pool,
        r"printf 'id,n\n0,0' | pts table put a.t -
        for n in 1 2 3; do printf 'id,n\n%s,%s' $n $n >$n; done
        for n in 1 2 3 1 2; do pts table append --id batch-$n a.t $n & jobs+=($!); done
        for job in ${jobs[@]}; do wait $job; done
        cat 3 | pts table append --id batch-3 a.t -",
    );
    assert_eq!(run(&pool, "pts table get a.t - | sort"), "0,0\n1,1\n2,2\n3,3\nid,n\n");
    pool.client.shell("pts table append --id batch-1 a.t 2").expect_one_line(1, &["other bytes"]);
    pool.wait();
    pool.client.shell("pts table append --id batch-1 a.t 1").expect(0, &["already"]);
}

#[test]
fn a_long_pipe_meets_the_table_as_other_appends_have_left_it() {
    let pool = Pool::new(2);
    // The other append runs once pts has read more than it reads ahead, and so has looked at the table.
    run(
        &pool,
        r"seq -f '%.0f,1' 400000 >rows
        for ends in '/\n' '\n/' /; do
            printf id,n\\n0,0${ends%/*} | pts table put --replace a.t -
            { echo id,n; cat rows; printf 0,1${ends#*/} | pts table append a.t - >&2; } | pts table append a.t -
            pts table get a.t - | cmp - <(printf 'id,n\n0,0\n0,1\n'; cat rows)
        done",
    );
}
