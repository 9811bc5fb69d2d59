//! Checks that a home's parameters can be put in force, and changes nothing. Reads the home and the files it names.
//! `ptsconfigure` and `pts doctor` use the same checks.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use tokio::sync::watch;

use crate::config::{Config, Home};
use crate::engine::Placement;
use crate::link::Keys;
use crate::pool::Access;
use crate::replication::set::MasterParams;
use crate::store::Tree;

/// The parameters, with the keys, the directory and the cores that they name.
pub struct CheckedConfig {
    pub config: Rc<Config>,
    pub master_params: MasterParams,
    pub keys: Arc<Keys>,
    pub placement: Placement,
    pub data_dir: Tree,
}

impl CheckedConfig {
    pub fn load(home: &Home) -> Result<Self> {
        let file = home.config_file()?;
        let config = file.config()?;
        let keys = Arc::new(Keys::of_home(home)?);
        let data_dir = open_data_dir(home, &config)?;
        if config.pool.catalogue.is_some() {
            pool_access(home, &config)?;
            home.check_pool_dir(&config)?;
        }
        if home.instance_name().is_some() {
            home.check_ports(&config)?;
        }
        let placement = Placement::new(&config)?;
        Ok(Self { config: Rc::new(config), master_params: MasterParams::of(&file), keys, placement, data_dir })
    }
}

pub fn open_data_dir(home: &Home, config: &Config) -> Result<Tree> {
    let path = home.data_dir(config);
    let shown = path.display();
    let cure = "create or mount it, or choose another with `ptsconfigure -param DATA_DIR=...`";
    let tree = Tree::open(&path).map_err(|error| anyhow!("cannot open DATA_DIR {shown}: {error}; {cure}"))?;
    let real_path = path.canonicalize()?;
    for private in [home.key_path(), home.state(""), home.log(""), home.run_dir()] {
        if private.canonicalize().is_ok_and(|private| private.starts_with(&real_path)) {
            bail!(
                "DATA_DIR {shown} contains {}, which must never be replicated; choose a directory beside it",
                private.display()
            );
        }
    }
    Ok(tree)
}

/// The way to the pool for anyone but a running worker. Reads the keys and etcd's credentials once, and dials nobody.
pub fn pool_access(home: &Home, config: &Config) -> Result<Access> {
    let (_, fixed_keys) = watch::channel(Arc::new(Keys::of_home(home)?));
    Access::new(home, config, fixed_keys, None)
}
